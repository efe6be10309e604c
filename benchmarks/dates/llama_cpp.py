"""A fine-tune of the date task in tiletune and in stock llama.cpp, and its cost there.

llama-server must be on PATH. It runs on one thread, and its CPU time is what is reported.
"""

import argparse
import json
import sys
from pathlib import Path
from statistics import fmean
from typing import Any

import psutil

import tiletune
from benchmarks.llama_server import serving
from tiletune.cli import main as run_command
from tiletune.config.load import compose_config
from tiletune.inference.metrics import exact_match

_LONGEST_REPLY = 24
_FLAGS = ("--threads", "1", "--ctx-size", "2048", "--parallel", "1", "--flash-attn", "off")


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.dates.llama_cpp", description=__doc__
    )
    add = parser.add_argument
    add("checkpoint", help="a run of `python -m benchmarks.dates`")
    add("data", type=Path, help="that benchmark's test.jsonl")
    add("output", type=Path, metavar="OUT")
    add("--release-images", type=int, default=5, metavar="N", help="to time the release on")
    args = parser.parse_args()

    rows = tiletune.predict(
        checkpoint=args.checkpoint,
        data=args.data,
        output_dir=args.output / "ours",
        max_new_tokens=_LONGEST_REPLY,
    )
    theirs, seconds = _served(args.checkpoint, args.output / "fine-tune", rows)
    ours = [row["prediction"] for row in rows]
    for name, replies in (("tiletune", ours), ("llama.cpp", theirs)):
        right = sum(exact_match(x, [row["answer"]]) for x, row in zip(replies, rows, strict=True))
        print(f"{name}: {right:.0f} of {len(rows)} exact")
    print(
        f"The same reply: {sum(exact_match(a, [b]) for a, b in zip(ours, theirs, strict=True)):.0f}"
    )
    print(f"CPU seconds per image, the fine-tune: {seconds:.1f}", flush=True)
    if few := rows[: args.release_images]:
        release = compose_config([], "smolvlm_lora").checkpoint.path
        _, seconds = _served(release, args.output / "release", few, "--max-tiles=1")
        print(f"CPU seconds per image, the release on one tile: {seconds:.1f}")


def _served(
    checkpoint: str, folder: Path, rows: list[dict[str, Any]], *flags: str
) -> tuple[list[str], float]:
    """The replies, and the mean CPU seconds for one."""
    if not folder.exists():
        run_command(["convert", checkpoint, str(folder), "--to=gguf", "--dtype=float32", *flags])
    replies, seconds = [], []
    with serving(folder, *_FLAGS, "--no-warmup") as server:
        process = psutil.Process(server.pid)
        for row in rows:
            before = sum(process.cpu_times()[:2])
            reply = server.ask(row["question"], Path(row["images"][0]), max_tokens=_LONGEST_REPLY)
            seconds.append(sum(process.cpu_times()[:2]) - before)
            replies.append(reply["choices"][0]["message"]["content"])
            print(
                json.dumps([row["answer"], row["prediction"], replies[-1], seconds[-1]]),
                file=sys.stderr,
            )
    return replies, fmean(seconds)


if __name__ == "__main__":
    main()
