"""tiletune predict: answer every row of a dataset, or every image of a folder."""

import argparse
from pathlib import Path

from tiletune.config_loading import add_config_arguments, load_config
from tiletune.errors import MAX_NEW_TOKENS, check_flag
from tiletune.launch import add_ranks_argument, launch, ranks_to_start


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument(
        "--max-new-tokens", type=int, default=256, metavar="N", help="(default: %(default)s)"
    )
    add_ranks_argument(parser, default="one per GPU, or 1 without GPUs")
    parser.epilog = (
        "checkpoint.path, data.path and output_dir are required. data.prompt is the question for "
        "a folder of images. predictions.jsonl goes to output_dir, and the same command resumes it."
    )


def run(args: argparse.Namespace) -> None:
    config = load_config(
        args, required=("checkpoint.path", "data.path", "output_dir"), answers=True
    )
    check_flag("--max-new-tokens", args.max_new_tokens, MAX_NEW_TOKENS)
    if ranks := ranks_to_start(args.nproc_per_node):
        from tiletune.training.preflight import preflight

        preflight(config, ranks, ranks)
        launch(args.command_line, ranks)
    else:
        from tiletune.display import Display
        from tiletune.inference.prediction import predict
        from tiletune.inference.row_records import PREDICTIONS

        predict(config, args.max_new_tokens)
        Display.of_rank().say(f"Wrote {Path(config.output_dir, PREDICTIONS)}")
