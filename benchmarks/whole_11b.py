"""QLoRA steps of the whole 11B, on the CPU or on one GPU: peak memory, beside the plan.

    python -m benchmarks.whole_11b --scratch /big/disk [--gpu-memory 11.5]

It writes 21 GB of random weights, trains `11b_qlora` on them in a new process, and removes them.
After a resize, the base/ that the run exports takes as much again.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

import torch
from PIL import Image

from benchmarks.random_weights import write_random_weights
from checkpoint.assets.bundle import Assets
from checkpoint.open import describe_gated
from tests.support.tiny import PHOTOS, TOKENIZER_MODEL
from tiletune.autotune.hardware import GPUS
from tiletune.builder.model import PRECISIONS, fastest_precision
from tiletune.config.load import compose_config
from tiletune.models.mllama.assets import completed_assets
from tiletune.models.mllama.config import MllamaSpec
from tiletune.tools.plan.report import make_plan
from tiletune.training.outputs.metrics import Metrics, read_metrics

_CONFIG = "11b_qlora"
_TRAIN = [sys.executable, str(Path(__file__).parents[1] / "recipes" / "command.py"), "train"]


def write_checkpoint(folder: Path) -> None:
    released = describe_gated(compose_config([], _CONFIG).checkpoint.path)
    assert released is not None
    tokenizer = Assets(folder, {"tokenizer.model": TOKENIZER_MODEL.read_bytes()})
    assets = completed_assets(tokenizer, MllamaSpec.of(released))
    write_random_weights(replace(released, assets=assets), folder)


def write_data(folder: Path, side: int, answer: str) -> Path:
    Image.open(PHOTOS[0]).resize((side, side)).save(folder / "dog.png")
    row = {"image": "dog.png", "question": "What is it?", "answer": answer}
    (folder / "train.jsonl").write_text(json.dumps(row) + "\n")
    return folder / "train.jsonl"


def peak_resident_bytes(command: list[str]) -> int:
    process = subprocess.Popen(command, stdout=sys.stderr)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit("The run failed.")
    return usage.ru_maxrss * 1024


def ballast(gibibytes_left: float) -> torch.Tensor:
    """While it lives, other processes and their CUDA contexts have a smaller card."""
    free = torch.cuda.mem_get_info()[0]
    if free < gibibytes_left * 2**30:
        raise SystemExit(f"The GPU has {free / 2**30:.1f} GiB free. Lower --gpu-memory.")
    return torch.empty(int(free - gibibytes_left * 2**30), dtype=torch.uint8, device="cuda")


def print_gpu_figures(steps: list[Metrics], plan: dict[str, Any]) -> None:
    peak, planned = steps[-1]["peak_memory_bytes"] or 0, plan["peak_bytes_per_rank"]
    print(f"Peak on the {torch.cuda.get_device_name()}: {peak / 2**30:.2f} GiB")
    print(f"Planned: {planned / 2**30:.2f} GiB ({planned / peak - 1:+.1%})")
    if len(steps) > 1:
        seconds = median(row["seconds"] or 0 for row in steps[1:])
        print(f"A step of {steps[-1]['tokens']:.0f} tokens, after the first: {seconds:.2f} s")
        print(f"Estimated for the {plan['gpu_model']}: {plan['estimated_seconds_per_step']:.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.whole_11b", description=__doc__)
    add = parser.add_argument
    add("--scratch", type=Path, help="needs 22 GB, or 43 with a resize")
    add("--gpu-memory", type=float, metavar="GIB", help="train on a GPU, with only so much free")
    add("--gpu-model", choices=GPUS, default="h100", help="for the estimate of a step's time")
    add("--tile-size", type=int, help="(default: 56, or 560 on a GPU)")
    add("--steps", type=int, default=3)
    add("--precision", choices=PRECISIONS, help="(default: fp32, or a GPU's own 16 bits)")
    args = parser.parse_args()
    on_gpu = args.gpu_memory is not None
    if not on_gpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    elif not torch.cuda.is_available():
        parser.error("--gpu-memory needs a GPU.")
    tile_size = args.tile_size or (560 if on_gpu else 56)
    answer = " ".join(["A dog on a board."] * (100 if on_gpu else 1))  # cut to 512 tokens
    device = torch.device("cuda" if on_gpu else "cpu")
    own = fastest_precision(device)
    held = [ballast(args.gpu_memory)] if on_gpu else []
    with tempfile.TemporaryDirectory(dir=args.scratch) as name:
        scratch = Path(name)
        write_checkpoint(scratch / "source")
        keys = [
            f"checkpoint.path={scratch / 'source'}",
            *(f"data.path={write_data(scratch, 2 * tile_size, answer)}", "data.max_tokens=512"),
            *(f"output_dir={scratch / 'run'}", f"model.tile_size={tile_size}"),
            *(f"train.steps={args.steps}", f"train.precision={args.precision or own}"),
            *("train.batch_size=1", "data.workers=0", "checkpoint.every=0", "lora.merge=false"),
        ]
        if not on_gpu:  # the plan cannot know what `auto` finds free on this machine
            keys += ["train.activation_checkpointing=full", "train.cuda_graphs=false"]
        began = time.monotonic()
        resident = peak_resident_bytes(
            [*_TRAIN, "--nproc-per-node=1", f"--config={_CONFIG}", *keys]
        )
        minutes, steps = (time.monotonic() - began) / 60, read_metrics(scratch / "run")
        held.clear()
        config, gpu_bytes = (
            compose_config(keys, _CONFIG),
            args.gpu_memory and args.gpu_memory * 2**30,
        )
        plan = make_plan(config, gpus=1, gpu_bytes=gpu_bytes, gpu_model=args.gpu_model)
    print(f"{plan['parameters']:,} parameters, in {minutes:.1f} minutes from load to export")
    print("Losses:", ", ".join(f"{row['loss']:.3f}" for row in steps))
    print(f"Peak resident: {resident / 2**30:.2f} GiB")
    if on_gpu:
        print_gpu_figures(steps, plan)
    else:
        planned = plan["peak_bytes_per_rank"] + plan["host_bytes_per_rank"]
        excess = planned / resident - 1
        print(f"Planned, device and host: {planned / 2**30:.2f} GiB ({excess:+.1%})")


if __name__ == "__main__":
    main()
