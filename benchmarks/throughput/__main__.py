"""Run tiletune, transformers and torchtune in turn on one checkpoint and dataset, and compare."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from itertools import combinations
from math import isclose
from pathlib import Path
from statistics import median
from typing import Any

import torch

from benchmarks.gpu.flops import peak_tflops
from benchmarks.throughput.workload import (
    ANSWERS,
    MIXES,
    scaled_spec,
    write_data,
    write_model,
    write_smolvlm,
)
from checkpoint.source import Format
from tiletune.training.outputs.metrics import read_metrics

Row = dict[str, Any]
NAMES = ("tiletune", "transformers", "transformers-tuned", "torchtune")


def main() -> None:
    gpus = torch.cuda.device_count()
    parser = argparse.ArgumentParser(prog="python -m benchmarks.throughput", description=__doc__)
    add = parser.add_argument
    add("--quick", action="store_true", help="beside transformers-tuned alone, in fewer steps")
    add("--smolvlm", type=int, metavar="PX", help="the released SmolVLM-256M, at this tile size")
    add("--scale", type=int, choices=(1, 2, 4, 8), default=2 if gpus else 8, help="1 is the 11B")
    add("--ranks", type=int, nargs="+")
    add("--mixes", nargs="+", choices=MIXES)
    add("--contenders", nargs="+", choices=NAMES)
    add("--answer", choices=ANSWERS, default="short", help="a few words, or a caption")
    add("--batch-size", type=int, default=6, help="rounded up to whole images' questions")
    add("--micro-batch-size", type=int, default=3)
    add("--steps", type=int, help="timed steps (default: 5, or 3 with --quick)")
    add("--fsdp", action="store_true", default=gpus > 0, help="shard weights, as GPUs always do")
    add("--peak-tflops", type=float, help="of one GPU in bf16, for MFU")
    add("--skip-growth", action="store_true", help="leave out the run on ten times the samples")
    args = parser.parse_args()
    # On a CPU, each rank holds every contender at once: 12 GB with SmolVLM.
    args.ranks = args.ranks or [1, 2][: gpus or (1 if args.smolvlm else 2)]
    args.steps = args.steps or (3 if args.quick else 5)
    # SmolVLM scales every image to the same edge, and torchtune does not have it.
    args.mixes = args.mixes or (["4 tiles", "4 questions"] if args.smolvlm else list(MIXES))
    args.contenders = args.contenders or (NAMES[::2] if args.quick or args.smolvlm else NAMES)

    with tempfile.TemporaryDirectory() as name:
        folder, tile_size = Path(name), args.smolvlm or scaled_spec(args.scale).vision.tile_size
        formats: list[Format] = ["hf", "torchtune"] if "torchtune" in args.contenders else ["hf"]
        dtype = torch.bfloat16 if gpus else torch.float32
        if args.smolvlm:
            write_smolvlm(folder, tile_size, dtype)
        else:
            write_model(folder, args.scale, dtype, formats)
        datasets = {
            m: str(write_data(folder, m, args.batch_size, tile_size, ANSWERS[args.answer]))
            for m in args.mixes
        }
        job = json.dumps({**vars(args), "folder": name, "datasets": datasets})
        rows: list[Row] = []
        for ranks in args.ranks:
            _torchrun(ranks, "-m", "benchmarks.throughput.measure", job, str(folder / "rows.json"))
            rows += json.loads((folder / "rows.json").read_text())
        _check_losses(rows, tolerance=2**-7 if gpus else 1e-5)
        _print_tables(rows, args)
        if not (args.skip_growth or args.quick):
            _print_growth(folder, tile_size, args)


def _torchrun(ranks: int, *arguments: str) -> None:
    threads = max(len(os.sched_getaffinity(0)) // ranks, 1)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    subprocess.run(
        [*launcher, f"--nproc-per-node={ranks}", *arguments],
        env={**os.environ, "OMP_NUM_THREADS": str(threads), "HF_HUB_DISABLE_PROGRESS_BARS": "1"},
        stdout=sys.stderr,
        check=True,
    )


def _check_losses(rows: list[Row], tolerance: float) -> None:
    """A ratio means nothing unless both sides did the same work. torchtune never does."""
    alike = [row for row in rows if row["name"] != "torchtune"]
    for first, other in combinations(alike, 2):
        if first["mix"] == other["mix"] and not isclose(
            first["loss"], other["loss"], rel_tol=tolerance
        ):
            sys.exit(f"These should have computed the same loss:\n{first}\n{other}")


def _print_tables(rows: list[Row], args: argparse.Namespace) -> None:
    _table("Samples per second, each at its fastest", rows, "samples_per_second", max)
    recomputing = [row for row in rows if row["recompute"] == "default"]
    _table(
        "The same with each one's activation checkpointing", recomputing, "samples_per_second", max
    )
    _table("GFLOP per sample", rows, "flops_per_sample", min, unit=10**9)
    title = f"Peak MiB above the weights, each at its leanest for {args.micro_batch_size} samples"
    _table(title, rows, "peak_bytes", min, unit=2**20)
    print(
        "\nIn brackets: the first column's figure over this one.\n"
        "transformers checkpoints its decoder alone. transformers-tuned has its encoder wrapped "
        "by hand too, and is given logits_to_keep, which needs every answer to come last.\n"
        "torchtune computes another function: it has no filler tokens and no mask, "
        "and pads only to the batch's largest image."
    )
    if torch.cuda.is_available() and not args.quick:
        gpu = torch.cuda.get_device_name()
        peak = args.peak_tflops or peak_tflops(gpu)
        for row in (row for row in rows if row["name"] == "tiletune" and not row["recompute"]):
            tflops = row["flops_per_sample"] * row["samples_per_second"] / row["ranks"] / 1e12
            share = f"MFU {tflops / peak:.1%}" if peak else "give --peak-tflops for MFU"
            where = f"{row['ranks']} x {gpu}, {row['mix']}, micro-batch {row['micro_batch_size']}"
            print(f"tiletune on {where}: {tflops:.0f} TFLOP/s each, {share}")


def _table(title: str, rows: list[Row], key: str, best: Any, unit: int = 1) -> None:
    rows = [row for row in rows if key in row]
    names = list(dict.fromkeys(row["name"] for row in rows))
    if not names:
        return
    header = ["Ranks", "Images", *names]
    print(f"\n{title}\n\n| {' | '.join(header)} |\n{'|---' * len(header)}|")
    for case in dict.fromkeys((row["ranks"], row["mix"]) for row in rows):
        own = [row for row in rows if (row["ranks"], row["mix"]) == case]
        values = [best(row[key] for row in own if row["name"] == name) / unit for name in names]
        figures = [f"{value:.0f}" if value >= 100 else f"{value:.3g}" for value in values]
        ratios = ["", *(f" ({values[0] / value:.2f}x)" for value in values[1:])]
        cells = (figure + ratio for figure, ratio in zip(figures, ratios, strict=True))
        print(f"| {' | '.join([*map(str, case), *cells])} |")


def _print_growth(folder: Path, tile_size: int, args: argparse.Namespace) -> None:
    print("\nOne epoch of the recipe on mixed images\n")
    print("| Samples | Median seconds per step | Peak MiB of the process |\n|---|---|---|")
    recipe = Path(__file__).parents[2] / "recipes" / "finetune.py"
    for samples in (5 * args.batch_size, 50 * args.batch_size):
        output = folder / f"run-{samples}"
        data = write_data(folder, "mixed", samples, tile_size, ANSWERS[args.answer])
        keys = [f"checkpoint.path={folder / 'hf'}", f"data.path={data}", f"output_dir={output}"]
        keys += [f"train.batch_size={args.batch_size}", "data.shuffle=false", "checkpoint.every=0"]
        _torchrun(1, str(recipe), *keys)
        history = read_metrics(output)
        seconds = median(row["seconds"] or 0 for row in history[1:])
        print(
            f"| {samples} | {seconds:.3g} | {(history[-1]['peak_memory_bytes'] or 0) / 2**20:.0f} |"
        )


main()
