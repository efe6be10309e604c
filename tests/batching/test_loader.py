import os
import subprocess
import sys
from contextlib import suppress
from unittest.mock import patch

import numpy as np
import psutil
import pytest
import torch
from PIL import Image

from checkpoint.open import describe
from tests.support.runs import ROWS, overrides, write_dataset
from tiletune.config.schema import DataConfig
from tiletune.data.batching.micro_batches import PackingConfig, RankBatches, prefetch
from tiletune.data.batching.sampler import BatchOrder
from tiletune.data.dataset import open_dataset
from tiletune.data.processor import Processor
from tiletune.distributed.collectives import rank_and_size
from tiletune.models.common.sample_packing import map_tensors

CPU = torch.device("cpu")


def batches_of(model, path):
    description, config = describe(str(model)), DataConfig(str(path))
    order = BatchOrder(np.arange(len(ROWS)), len(ROWS), seed=0)
    processor, packing = Processor(description, config, "03 Feb 2031"), PackingConfig(2, True, 0.1)
    dataset = open_dataset(config)
    return RankBatches(dataset, order, processor, description.spec, packing, *rank_and_size())


def contents(batch):
    micro_batches = map_tensors(tuple(batch.micro_batches), lambda x: (x.dtype, x.tolist()))
    return batch.counts, batch.batch_digest, micro_batches


def count_opens(model, path, workers):
    """In this rank, over more steps than its workers take ahead."""
    batches, steps = batches_of(model, path), range(1, 5)
    with patch.object(Image, "open", wraps=Image.open) as opens:
        loaded = list(prefetch(batches, steps, workers, CPU))
    assert list(map(contents, loaded)) == [contents(batches[step]) for step in steps]
    return opens.call_count / len(steps)


@pytest.mark.parametrize("workers", [0, 1])
def test_an_image_is_opened_once_for_its_size_and_once_for_its_pixels_by_any_worker(
    workers, tiny, ranks, tmp_path
):
    rows = [
        row | {"images": [f"1x{n % 4 + 1}-{n}-{i}.png" for i in range(len(row["images"]))]}
        for n, row in enumerate(ROWS)
    ]
    opens = ranks(2).run(count_opens, tiny(), write_dataset(tmp_path, rows, distinct=True), workers)
    assert sum(opens) == (1 if workers else 2) * sum(len(row["images"]) for row in ROWS)


def training_script(folder, pairs):
    """As users write them: with no __main__ guard, and beside a folder named as our package."""
    (folder / "checkpoint").mkdir()
    script = folder / "scripts" / "train.py"
    script.parent.mkdir()
    script.write_text(f"import tiletune\nprint('The script runs.')\ntiletune.train(*{pairs})\n")
    scratch = folder / ("too-long-for-a-socket-" * 5)
    scratch.mkdir()
    environment = {**os.environ, "TMPDIR": str(scratch)}
    return subprocess.Popen(
        [sys.executable, "-u", script],
        cwd=folder,
        env=environment,
        stdout=subprocess.PIPE,
        text=True,
    )


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE


def test_workers_come_from_a_fork_server_run_no_script_and_end_with_a_killed_rank(
    shallow, tmp_path
):
    keys = ("data.workers=2", "train.steps=100000", "checkpoint.every=0")
    rank = training_script(tmp_path, overrides(shallow(), write_dataset(tmp_path), "run", *keys))
    try:
        said = []
        for line in rank.stdout:
            said.append(line)
            if line.startswith("step "):
                break
        children = psutil.Process(rank.pid).children()
        [server] = (child for child in children if "forkserver" in " ".join(child.cmdline()))
        workers = server.children()
    finally:
        rank.kill()
        rank.wait()
    for _ in range(300):
        if not (alive := list(filter(is_alive, children + workers))):
            break
        psutil.wait_procs(alive, timeout=0.1)
    for process in alive:
        process.kill()
    assert (len(workers), alive, said.count("The script runs.\n")) == (2, [], 1)
