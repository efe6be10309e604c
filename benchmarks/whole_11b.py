"""QLoRA steps of the whole 11B on the CPU: peak resident memory, beside the plan.

    python -m benchmarks.whole_11b --scratch /big/disk

It writes 21 GB of random weights, trains `11b_qlora` on them in a new process, and removes them.
The resized base/ that the run exports takes as much again.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from PIL import Image

from checkpoint.assets.bundle import Assets
from checkpoint.converting import convert
from checkpoint.families import tensor_shapes
from checkpoint.families.mllama.settings import completed_assets
from checkpoint.families.mllama.spec import MllamaSpec
from checkpoint.opening import describe_gated
from checkpoint.ranks.boxes import Box, box_shape
from checkpoint.source import Description
from tests.support.tiny import PHOTOS, TOKENIZER_MODEL
from tiletune.config_loading import compose_config
from tiletune.planning.report import make_plan
from tiletune.training.outputs.metrics import read_metrics

_CONFIG = "11b_qlora"
_TRAIN = [sys.executable, str(Path(__file__).parents[1] / "recipes" / "command.py"), "train"]


@dataclass(frozen=True)
class RandomSource:
    """Each tensor is a window at a random place in one pool, since drawing 10^10 takes minutes."""

    description: Description
    pool: torch.Tensor

    @property
    def dtypes(self) -> Mapping[str, torch.dtype]:
        return dict.fromkeys(tensor_shapes(self.description.spec), torch.bfloat16)

    def read(self, name: str, box: Box) -> torch.Tensor:
        shape = torch.Size(box_shape(box))
        start = int(torch.randint(len(self.pool) - shape.numel(), ()))
        values = self.pool[start : start + shape.numel()].view(shape)
        # Norms scale by about 1, and gates are open.
        return values + 1 if len(shape) == 1 and not name.endswith("bias") else values


def write_checkpoint(folder: Path) -> None:
    released = describe_gated(compose_config([], _CONFIG).checkpoint.path)
    assert released is not None
    tokenizer = Assets(folder, {"tokenizer.model": TOKENIZER_MODEL.read_bytes()})
    assets = completed_assets(tokenizer, MllamaSpec.of(released))
    torch.manual_seed(0)
    pool = torch.empty(600_000_000, dtype=torch.bfloat16).uniform_(-0.03, 0.03)
    convert(RandomSource(replace(released, assets=assets), pool), folder, "hf")


def write_data(folder: Path, side: int) -> Path:
    Image.open(PHOTOS[0]).resize((side, side)).save(folder / "dog.png")
    row = {"image": "dog.png", "question": "What is it?", "answer": "A dog on a board."}
    (folder / "train.jsonl").write_text(json.dumps(row) + "\n")
    return folder / "train.jsonl"


def peak_resident_bytes(command: list[str]) -> int:
    process = subprocess.Popen(command, stdout=sys.stderr)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit("The run failed.")
    return usage.ru_maxrss * 1024


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.whole_11b", description=__doc__)
    parser.add_argument("--scratch", type=Path, help="needs 43 GB")
    parser.add_argument("--tile-size", type=int, default=56)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--precision", choices=("fp32", "bf16"), default="fp32")
    args = parser.parse_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    with tempfile.TemporaryDirectory(dir=args.scratch) as name:
        scratch = Path(name)
        write_checkpoint(scratch / "source")
        keys = [
            f"checkpoint.path={scratch / 'source'}",
            f"data.path={write_data(scratch, 2 * args.tile_size)}",
            *(f"output_dir={scratch / 'run'}", f"model.tile_size={args.tile_size}"),
            *(f"train.steps={args.steps}", f"train.precision={args.precision}"),
            *("train.batch_size=1", "data.workers=0", "checkpoint.every=0", "lora.merge=false"),
        ]
        began = time.monotonic()
        measured = peak_resident_bytes([*_TRAIN, f"--config={_CONFIG}", *keys])
        minutes, steps = (time.monotonic() - began) / 60, read_metrics(scratch / "run")
        plan = make_plan(compose_config(keys, _CONFIG), gpus=1)
    planned = plan["peak_bytes_per_rank"] + plan["host_bytes_per_rank"]
    print(f"{plan['parameters']:,} parameters, in {minutes:.0f} minutes from load to export")
    print("Losses:", ", ".join(f"{row['loss']:.3f}" for row in steps))
    print(f"Peak resident: {measured / 2**30:.2f} GiB")
    print(f"Planned, device and host: {planned / 2**30:.2f} GiB ({planned / measured - 1:+.1%})")


if __name__ == "__main__":
    main()
