"""tiletune train: recipes/finetune.py, from an installed package."""

import argparse
import os

from tiletune.config_loading import add_config_arguments, config_yaml, load_config
from tiletune.errors import UserError
from tiletune.launch import default_ranks, launch


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument(
        "--nproc-per-node",
        type=int,
        metavar="N",
        help="ranks to start on this machine (default: one per GPU, or 1 without GPUs)",
    )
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
    ranks = default_ranks() if args.nproc_per_node is None else args.nproc_per_node
    if ranks < 1:
        raise UserError(f"--nproc-per-node is {ranks}. Use 1 or more.")
    if ranks == 1 or "TORCHELASTIC_RUN_ID" in os.environ:
        from tiletune.recipes.finetune import finetune

        finetune(config)
        return
    from tiletune.training.preflight import preflight

    preflight(config, ranks, ranks)
    launch("finetune", [f"--config={args.config}", *args.overrides], ranks)
