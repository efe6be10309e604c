"""Fine-tune SmolVLM-256M at smaller tile sizes, and print accuracy against cost per image.

Every run and score stays in OUT, so a second call does only what is new.
"""

import argparse
import json
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path

from benchmarks.dates.plot import Figures, plot
from benchmarks.dates.scoring import score
from benchmarks.dates.task import write_task
from tiletune.config.load import compose_config
from tiletune.training.outputs.metrics import read_metrics

_CONFIG = "smolvlm_lora"
_TRAIN = [sys.executable, str(Path(__file__).parents[2] / "recipes" / "command.py"), "train"]


def main() -> None:
    shipped = compose_config([], _CONFIG)
    parser = argparse.ArgumentParser(prog="python -m benchmarks.dates", description=__doc__)
    add = parser.add_argument
    add("clone", type=Path, help="of https://github.com/zzzDavid/ICDAR-2019-SROIE")
    add("output", type=Path, metavar="OUT")
    add("--tile-sizes", type=int, nargs="*", default=[256, 192])
    add("--rules", nargs="+", default=["crop"], help="values of model.resize")
    add("--seeds", type=int, nargs="+", default=[0])
    add("--crops", type=int, default=2, help="of each training receipt")
    add("--keys", nargs="+", default=[], metavar="KEY=VALUE", help="to change the config by")
    add("--split", choices=("validation", "test"), default="test", help="tune on validation alone")
    add("--skip-release", action="store_true")
    args = parser.parse_args()
    if not (args.clone / "data" / "key").is_dir():
        parser.error(f"{args.clone} has no data/key. Give a clone of the SROIE repository.")

    task = args.output / f"task-{args.crops}"
    if not (task / "train.jsonl").exists():
        write_task(args.clone, task, args.crops)
    data, results = task / f"{args.split}.jsonl", {}
    if not args.skip_release:
        measure = partial(score, shipped.checkpoint.path, data, do_image_splitting=False)
        results["512 px, the release on one tile"] = _kept(
            args.output / f"release-{args.split}.json", measure
        )
    for size, rule, seed in product(args.tile_sizes, args.rules, args.seeds):
        run = args.output / "-".join([f"{size}-{rule}-crops{args.crops}-seed{seed}", *args.keys])
        keys = [f"model.tile_size={size}", "model.max_tiles=1", f"model.resize={rule}"]
        keys += [f"train.seed={seed}", f"data.path={task / 'train.jsonl'}", f"output_dir={run}"]
        figures = _kept(run / "seconds.json", partial(_train, run, [*keys, *args.keys]))
        figures |= _kept(run / f"{args.split}.json", partial(score, str(run / "final"), data))
        name = f"{size} px, fine-tuned" + f", {rule}" * (len(args.rules) > 1)
        results[name + f", seed {seed}" * (len(args.seeds) > 1)] = figures

    print("\n| Model | Exact | Reply holds the date | GFLOP per image | Minutes to train |")
    print("|---" * 5 + "|")
    for name, row in results.items():
        minutes = f"{row['seconds'] / 60:.0f}" if "seconds" in row else ""
        cells = f"{row['exact']:.0%} | {row['held']:.0%} | {row['flops'] / 1e9:.0f}"
        print(f"| {name} | {cells} | {minutes} |")
    plot(results, args.output / f"{args.split}.png")


def _train(run: Path, keys: list[str]) -> Figures:
    began = time.monotonic()
    subprocess.run([*_TRAIN, f"--config={_CONFIG}", *keys], stdout=sys.stderr, check=True)
    stepping = sum(row["seconds"] or 0 for row in read_metrics(run))  # more, if it was resumed
    return {"seconds": max(time.monotonic() - began, stepping)}


def _kept(path: Path, measure: Callable[[], Figures]) -> Figures:
    if not path.exists():
        path.write_text(json.dumps(measure()))
    return dict(json.loads(path.read_text()))


main()
