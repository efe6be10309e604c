"""tiletune eval: score a checkpoint on a dataset, at one tile size or several."""

import argparse
from pathlib import Path

from tiletune.cli.arguments import (
    add_config_arguments,
    add_limit_argument,
    add_ranks_argument,
    config_or_launch,
)


def _sizes(text: str) -> list[int]:
    try:
        return [int(size) for size in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a list such as 448,560") from None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument(
        "--tile-sizes",
        type=_sizes,
        metavar="N,N",
        help="compare these sizes, resizing the checkpoint to each (default: model.tile_size)",
    )
    add_limit_argument(parser, "twice the length of each row's answer, and at least 64")
    parser.add_argument(
        "--turns",
        choices=("last", "all"),
        default="last",
        help="which of a row's assistant turns to score (default: %(default)s)",
    )
    parser.add_argument("--group-by", metavar="COLUMN", help="also score each value of a column")
    add_ranks_argument(parser)
    parser.epilog = (
        "checkpoint.path, data.path and output_dir are required. "
        "predictions.jsonl, scores.json and report.html go to output_dir."
    )


def run(args: argparse.Namespace) -> None:
    if config := config_or_launch(args):
        from tiletune.display import Display
        from tiletune.inference.evaluate.job import evaluate
        from tiletune.inference.evaluate.results import REPORT, SCORES
        from tiletune.inference.records import PREDICTIONS

        evaluate(
            config, args.tile_sizes, args.max_new_tokens, turns=args.turns, group_by=args.group_by
        )
        files = (Path(config.output_dir, name) for name in (PREDICTIONS, SCORES, REPORT))
        Display.of_rank().say("Wrote {}, {} and {}".format(*files))
