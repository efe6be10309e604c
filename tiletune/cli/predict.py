"""tiletune predict: answer every row of a dataset, or every image of a folder."""

import argparse
from pathlib import Path

from tiletune.cli.arguments import (
    add_config_arguments,
    add_limit_argument,
    add_ranks_argument,
    config_or_launch,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    add_limit_argument(parser)
    add = parser.add_argument
    add("--fallback", metavar="CHECKPOINT", help="a dearer model, for the rows below P")
    add("--min-confidence", type=float, metavar="P", help="from 0 to 1; `tiletune compare` helps")
    add_ranks_argument(parser)
    parser.epilog = (
        "checkpoint.path, data.path and output_dir are required. data.prompt is the question for "
        "a folder of images. predictions.jsonl goes to output_dir, and the same command resumes it."
    )


def run(args: argparse.Namespace) -> None:
    if config := config_or_launch(args):
        from tiletune.display import Display
        from tiletune.inference.predict.cascade import Cascade
        from tiletune.inference.predict.job import predict
        from tiletune.inference.records import PREDICTIONS

        predict(config, args.max_new_tokens, Cascade.of(args.fallback, args.min_confidence))
        Display.of_rank().say(f"Wrote {Path(config.output_dir, PREDICTIONS)}")
