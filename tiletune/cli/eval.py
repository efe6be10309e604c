"""tiletune eval: score a checkpoint on a dataset, at one resolution or several."""

import argparse
from pathlib import Path

from tiletune.cli.arguments import (
    add_config_arguments,
    add_limit_argument,
    add_ranks_argument,
    config_or_launch,
    load_config,
)
from tiletune.config.schema import Config
from tiletune.errors import UserError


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
    parser.add_argument(
        "--max-pixels",
        type=_sizes,
        metavar="N,N",
        help="the same for a model with no tiles (default: model.max_pixels)",
    )
    add_limit_argument(parser, "twice the length of each row's answer, and at least 64")
    parser.add_argument(
        "--turns",
        choices=("last", "all"),
        default="last",
        help="which of a row's assistant turns to score (default: %(default)s)",
    )
    parser.add_argument("--group-by", metavar="COLUMN", help="also score each value of a column")
    parser.add_argument(
        "--metric",
        metavar="MODULE:FUNCTION",
        help="also report the mean of your own function(prediction, answers)",
    )
    parser.add_argument(
        "--predictions",
        type=Path,
        metavar="FILE",
        help="score the replies in this file, and run no model",
    )
    add_ranks_argument(parser)
    parser.epilog = (
        "data.path and output_dir are required, and so is checkpoint.path or --predictions. "
        "predictions.jsonl, scores.json and report.html go to output_dir."
    )


def run(args: argparse.Namespace) -> None:
    config: Config | None
    if args.predictions:
        if args.tile_sizes or args.max_pixels or args.max_new_tokens is not None:
            raise UserError(
                "--predictions runs no model. Leave out --tile-sizes, --max-pixels and "
                "--max-new-tokens."
            )
        config = load_config(args, required=("data.path", "output_dir"), infers=True)
    else:
        config = config_or_launch(args)
    if not config:
        return
    from tiletune.display import Display
    from tiletune.inference.custom_metric import CustomMetric
    from tiletune.inference.evaluate.job import evaluate, evaluate_predictions
    from tiletune.inference.evaluate.results import REPORT, SCORES
    from tiletune.inference.records import PREDICTIONS

    metric = None if args.metric is None else CustomMetric.load("--metric", args.metric)
    options = {"turns": args.turns, "group_by": args.group_by, "metric": metric}
    if args.predictions:
        evaluate_predictions(config, args.predictions, **options)
    else:
        evaluate(
            config, args.tile_sizes, args.max_new_tokens, max_pixels=args.max_pixels, **options
        )
    files = (Path(config.output_dir, name) for name in (PREDICTIONS, SCORES, REPORT))
    Display.of_rank().say("Wrote {}, {} and {}".format(*files))
