"""What eval and predict do alike before they answer a dataset."""

import argparse

from tiletune.cli.launch import launch, ranks_to_start, world_size
from tiletune.config.load import load_config
from tiletune.config.schema import Config
from tiletune.errors import MAX_NEW_TOKENS, check_flag


def add_limit_argument(
    parser: argparse.ArgumentParser,
    default: str = "256, or more if the model's answers were longer",
) -> None:
    parser.add_argument("--max-new-tokens", type=int, metavar="N", help=f"(default: {default})")


def config_or_launch(args: argparse.Namespace) -> Config | None:
    """None if the work was done by ranks that it started."""
    required = ("checkpoint.path", "data.path", "output_dir")
    config = load_config(args, required=required, infers=True)
    check_flag("--max-new-tokens", args.max_new_tokens, MAX_NEW_TOKENS)
    if not (ranks := ranks_to_start(args.nproc_per_node)):
        return config
    from tiletune.builder.preflight import preflight

    preflight(config, *world_size(ranks))
    launch(args.command_line, ranks)
    return None
