"""tiletune train: recipes/finetune.py, from an installed package."""

import argparse

from tiletune.config_loading import add_config_arguments, config_yaml, load_config
from tiletune.launch import add_ranks_argument, launch, ranks_to_start, run_finetune_here


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    add_ranks_argument(parser, default="one per GPU, or 1 without GPUs")
    parser.add_argument(
        "--show-config", action="store_true", help="print every key with its value, and exit"
    )
    parser.epilog = (
        "checkpoint.path, data.path and output_dir are required. "
        "The same command on the same output_dir resumes."
    )


def run(args: argparse.Namespace) -> None:
    if args.show_config:
        print(config_yaml(load_config(args, required=())), end="")
        return
    config = load_config(args, required=("checkpoint.path", "data.path", "output_dir"))
    if ranks := ranks_to_start(args.nproc_per_node):
        from tiletune.training.preflight import preflight

        preflight(config, ranks, ranks, trains=True)
        launch(args.command_line, ranks)
    else:
        run_finetune_here([f"--config={args.config}", *args.overrides])
