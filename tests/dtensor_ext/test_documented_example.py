"""The training loop in docs/dtensor_ext.md, launched as the page says."""

import re
import sys
from pathlib import Path

import torch
import torch.nn.functional as F

from tests.support.runs import run_command

PAGE = Path(__file__).parents[2] / "docs" / "dtensor_ext.md"

# Runs the example unchanged, and saves the position table as the first optimizer step finds it.
OBSERVER = """
import os
import runpy

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

seen = {}


def observe(optimizer, *_):
    if not seen:
        [table] = [p for p in optimizer.param_groups[0]["params"] if len(p) == 7 * 7]
        seen.update(local_rows=len(table.to_local()), loaded=table.detach().full_tensor())


register_optimizer_step_pre_hook(observe)
seen["original"] = runpy.run_path("example.py")["checkpoint"]["positions"]
torch.save(seen, f"rank-{os.environ['RANK']}.pt")
"""


def test_the_example_loads_an_interpolated_table_and_trains_on_two_ranks(tmp_path):
    section = PAGE.read_text().partition("\n## Example\n")[2]
    [example, *_] = re.findall(r"```python\n(.*?)```", section, re.DOTALL)
    [options] = re.findall(r"`torchrun (.*?) example\.py`", section)
    (tmp_path / "example.py").write_text(example)
    (tmp_path / "observer.py").write_text(OBSERVER)

    torchrun = [sys.executable, "-m", "torch.distributed.run", *options.split()]
    done = run_command([*torchrun, "observer.py"], cwd=tmp_path)
    assert done.returncode == 0, done.stderr

    ranks = [torch.load(tmp_path / f"rank-{rank}.pt") for rank in range(2)]
    assert [seen["local_rows"] for seen in ranks] == [25, 24]
    for seen in ranks:
        image = seen["original"].T.reshape(1, -1, 4, 4).contiguous()  # [1, dim, rows, columns]
        expected = F.interpolate(image, (7, 7), mode="bicubic")[0].flatten(1).T
        torch.testing.assert_close(seen["loaded"], expected)
    losses = [float(loss) for loss in re.findall(r"loss (\S+),", done.stdout)]
    assert losses[-1] < 0.1 * losses[0], losses
