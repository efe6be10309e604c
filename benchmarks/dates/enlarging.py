"""Compare the rules for a larger tile on SmolVLM-256M, with no training.

The crops are so wide that 512 px leaves the date hard to read.
"""

import argparse
import json
from pathlib import Path
from statistics import fmean

from benchmarks.accuracy import RELEASE, run_tiletune
from benchmarks.dates.task import write_task

_CROP_WIDTH = 10


def main() -> None:
    parser = argparse.ArgumentParser(prog=f"python -m {__spec__.name}", description=__doc__)
    add = parser.add_argument
    add("clone", type=Path, help="of https://github.com/zzzDavid/ICDAR-2019-SROIE")
    add("output", type=Path, metavar="OUT")
    add("--tile-size", type=int, default=768)
    add("--rules", nargs="+", default=["bilinear", "wrap"], help="values of model.resize")
    add("--split", choices=("validation", "test"), default="test", help="tune on validation alone")
    args = parser.parse_args()

    if not ((task := args.output / "task-wide") / "test.jsonl").exists():
        write_task(args.clone, task, 0, _CROP_WIDTH)
    print("| Tile | model.resize | Reply holds the date | Loss |\n|---|---|---|---|")
    for size, rule in [(512, "null"), *((args.tile_size, rule) for rule in args.rules)]:
        folder = args.output / f"untrained-{size}-{rule}-{args.split}"
        if not (folder / "scores.json").exists():
            keys = [f"checkpoint.path={RELEASE}", "model.max_tiles=1", "train.precision=bf16"]
            keys += [f"model.tile_size={size}", f"model.resize={rule}", f"output_dir={folder}"]
            run_tiletune(
                "eval", *keys, f"data.path={task / args.split}.jsonl", "--max-new-tokens=24"
            )
        rows = map(json.loads, (folder / "predictions.jsonl").read_text().splitlines())
        held = fmean(row["answers"][0].lower() in row["prediction"].lower() for row in rows)
        [scores] = json.loads((folder / "scores.json").read_text())
        print(f"| {size} px | {rule} | {held:.0%} | {scores['loss']:.3f} |")


main()
