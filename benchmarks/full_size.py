"""Train a random model of the 11B's size on one GPU, and set its peak memory beside the plan's.

It needs 65 GB of temporary disk space, which it frees at the end.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import torch

from benchmarks.throughput.workload import ANSWERS, scaled_spec, write_data, write_model
from tiletune.training.metrics import read_metrics

CASES = {
    "lora": ["--config=11b_lora"],
    "lora-672": ["--config=11b_lora", "model.tile_size=672"],
    "offload": ["--config=11b_lora_offload"],
    "defaults": [],
}
_TILETUNE = [sys.executable, str(Path(__file__).parents[1] / "recipes" / "command.py")]
_BATCH_SIZE = 4


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.full_size", description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--scale", type=int, choices=(1, 2, 4, 8), default=1, help="1 is the 11B")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("error: This benchmark needs a GPU.")

    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor(len(args.cases)) as pool:
        folder, tile_size = Path(name), scaled_spec(args.scale).vision.tile_size
        write_model(folder, args.scale, torch.bfloat16, ["hf"])
        # Large enough to fill four tiles after a resize too.
        data = write_data(folder, "4 tiles", _BATCH_SIZE, 2 * tile_size, ANSWERS["long"])
        keys = [f"checkpoint.path={folder / 'hf'}", f"data.path={data}", "checkpoint.every=0"]
        keys += [f"train.steps={args.steps}", f"train.batch_size={_BATCH_SIZE}"]
        plans = list(pool.map(_planned_peak, ([*CASES[case], *keys] for case in args.cases)))
        print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
        print("| Case | Planned GiB | Measured GiB | Samples per second | Whole run, s |")
        print("|---" * 5 + "|")
        for case, planned in zip(args.cases, plans, strict=True):
            peak, speed, seconds = _train([*CASES[case], *keys], folder / "run")
            figures = f"{planned / 2**30:.1f} | {peak / 2**30:.1f} | {speed:.2f} | {seconds:.0f}"
            print(f"| {case} | {figures} |", flush=True)


def _planned_peak(keys: list[str]) -> int:
    command = [*_TILETUNE, "plan", "--gpus=1", "--json", *keys]
    return int(json.loads(subprocess.check_output(command))["peak_bytes_per_rank"])


def _train(keys: list[str], output: Path) -> tuple[float, float, float]:
    """Peak bytes, samples per second after the first step, and seconds from start to export."""
    began = time.monotonic()
    command = [*_TILETUNE, "train", "--nproc-per-node=1", *keys, f"output_dir={output}"]
    subprocess.run(command, stdout=sys.stderr, check=True)
    seconds, history = time.monotonic() - began, read_metrics(output)
    shutil.rmtree(output)
    if any(row["skipped"] for row in history):
        sys.exit("error: A step had a non-finite loss or gradient.")
    speed = median(row["samples_per_second"] or 0 for row in history[1:])
    return history[-1]["peak_memory_bytes"] or 0, speed, seconds


main()
