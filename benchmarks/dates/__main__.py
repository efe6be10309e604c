"""Fine-tune SmolVLM-256M at smaller tile sizes, and print accuracy against cost per image.

Every run and score stays in OUT, so a second call does only what is new.
"""

import argparse
from functools import partial
from itertools import product
from pathlib import Path

from benchmarks.accuracy import RELEASE, Results, kept, run_tiletune, stock_replies, train
from benchmarks.dates.plot import Point, plot
from benchmarks.dates.scoring import cascade, scores_of, threshold_within
from benchmarks.dates.task import QUESTION, write_task

_LONGEST_REPLY = 24
_CASCADE_BUDGET = 0.4  # of the release's cost, on the validation split


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.dates", description=__doc__)
    add = parser.add_argument
    add("clone", type=Path, help="of https://github.com/zzzDavid/ICDAR-2019-SROIE")
    add("output", type=Path, metavar="OUT")
    add("--tile-sizes", nargs="*", default=["256"], metavar="PIXELS[/SCALE_FACTOR]")
    add("--rules", nargs="+", default=["crop"], help="values of model.resize")
    add("--seeds", type=int, nargs="+", default=[0])
    add("--crops", type=int, default=4, help="of each training receipt")
    add("--keys", nargs="+", default=[], metavar="KEY=VALUE", help="to change the config by")
    add("--split", choices=("validation", "test"), default="test", help="tune on validation alone")
    add("--distill", action="store_true", help="learn from the release on one tile, with no label")
    add("--cascade", action="store_true", help="also score each with the release as its fallback")
    add("--skip-release", action="store_true")
    args = parser.parse_args()
    if not (args.clone / "data" / "key").is_dir():
        parser.error(f"{args.clone} has no data/key. Give a clone of the SROIE repository.")

    task = args.output / f"task-{args.crops}"
    if not (task / "unlabelled.jsonl").exists():
        write_task(args.clone, task, args.crops)

    def replies(run: Path | None, split: str = args.split) -> Results:
        model = str(run / "final") if run else RELEASE
        measure = partial(stock_replies, model, task / f"{split}.jsonl", _LONGEST_REPLY)
        return kept(run / f"{split}.json" if run else args.output / f"{split}.json", measure)

    rows = [] if args.skip_release else [("The release on one tile", scores_of(replies(None)))]
    points = [Point("512 px", True, row) for _, row in rows]
    data = _distilling(task, args.output) if args.distill else [f"data.path={task}/train.jsonl"]
    for size, rule, seed in product(args.tile_sizes, args.rules, args.seeds):
        pixels, _, scale = size.partition("/")
        method = "distill" if args.distill else "sft"
        parts = [pixels, f"scale{scale or 4}", rule, method, f"crops{args.crops}", f"seed{seed}"]
        run = args.output / "-".join([*parts, *args.keys])
        keys = [f"model.tile_size={pixels}", f"model.scale_factor={scale or 4}"]
        keys += [f"model.resize={rule}", f"train.seed={seed}", *data, *args.keys]
        seconds = kept(run / "seconds.json", partial(train, run, keys))
        name = f"{pixels} px, scale factor {scale or 4}, {rule}, seed {seed}"
        rows.append((name, scores_of(replies(run)) | seconds))
        points.append(Point(f"{pixels} px", False, rows[-1][1]))
        if args.cascade:
            budget = _CASCADE_BUDGET * replies(None)["flops"]
            threshold = threshold_within(budget, replies(run, "validation"), replies(None)["flops"])
            combined = cascade(replies(run), replies(None), threshold)
            rows.append((f"{name}, and the release below {threshold:.2f}", scores_of(combined)))

    print("\n| Model | Exact | Reply holds the date | GFLOP per image | Minutes to train |")
    print("|---" * 5 + "|")
    for name, row in rows:
        minutes = f"{row['seconds'] / 60:.0f}" if "seconds" in row else ""
        cells = f"{row['exact']:.0%} | {row['held']:.0%} | {row['flops'] / 1e9:.0f}"
        print(f"| {name} | {cells} | {minutes} |")
    plot(points, args.output / f"{args.split}.png")


def _distilling(task: Path, output: Path) -> list[str]:
    """The crops are smaller than a tile, so more tiles would show the teacher nothing more."""
    if not (teacher := output / "teacher").exists():
        run_tiletune("convert", RELEASE, teacher, "--to=hf", "--max-tiles=1")
    data = [f"data.path={task}/unlabelled.jsonl", f"data.prompt={QUESTION}"]
    return ["train.objective=distill", f"distill.teacher={teacher}", *data]


main()
