"""Fine-tune SmolVLM-256M on typewritten lines, and print the CER of each data.image_fit.

Every run and score stays in OUT, so a second call does only what is new.
"""

import argparse
from functools import partial
from pathlib import Path

import jiwer

from benchmarks.accuracy import kept, stock_replies, train
from benchmarks.text_lines.task import write_task

_LONGEST_REPLY = 48


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.text_lines", description=__doc__)
    add = parser.add_argument
    add("clone", type=Path, help="of https://github.com/HTR-United/tapuscorpus")
    add("output", type=Path, metavar="OUT")
    add("--fits", nargs="+", default=["fold"], help="values of data.image_fit")
    add("--keys", nargs="+", default=[], metavar="KEY=VALUE", help="to change the config by")
    add("--split", choices=("validation", "test"), default="test", help="tune on validation alone")
    args = parser.parse_args()
    if not any(args.clone.glob("data/*/*.xml")):
        parser.error(f"{args.clone} has no data/*/*.xml. Give a clone of Tapuscorpus.")

    if not ((task := args.output / "task") / "train.jsonl").exists():
        write_task(args.clone, task)
    print("| data.image_fit | CER | GFLOP per image | Minutes to train |\n|---|---|---|---|")
    for fit in args.fits:
        run, data = args.output / "-".join([fit, *args.keys]), task / f"{args.split}.jsonl"
        keys = ["model.tile_size=256", f"data.image_fit={fit}", f"data.path={task}/train.jsonl"]
        minutes = (
            kept(run / "seconds.json", partial(train, run, [*keys, *args.keys]))["seconds"] / 60
        )
        added = None if fit == "stretch" else fit  # the stock processor stretches
        measure = partial(stock_replies, str(run / "final"), data, _LONGEST_REPLY, added)
        replies = kept(run / f"{args.split}.json", measure)
        answers, texts = ([row[key] for row in replies["rows"]] for key in ("answer", "reply"))
        cer = jiwer.cer(answers, texts)
        print(f"| {fit} | {cer:.1%} | {replies['flops'] / 1e9:.0f} | {minutes:.0f} |")


main()
