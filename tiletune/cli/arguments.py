"""The flags that several commands share, and the config that they give."""

import argparse
from collections.abc import Sequence

from tiletune.cli.launch import launch, ranks_to_start, world_size
from tiletune.config.files import DEFAULT_CONFIG, shipped_configs
from tiletune.config.load import compose_config, config_yaml, for_inference
from tiletune.config.overrides import closest_key
from tiletune.config.schema import Config
from tiletune.errors import MAX_NEW_TOKENS, check_flag, printable

ALL_PATHS = ("checkpoint.path", "data.path", "output_dir")


def add_config_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "overrides",
        nargs="*",
        metavar="KEY=VALUE",
        help="config keys, such as checkpoint.path=DIR data.path=FILE model.tile_size=672; "
        "`tiletune train --show-config` lists them all",
    )
    parser.add_argument(
        "--config",
        "--config-name",
        default=DEFAULT_CONFIG,
        metavar="NAME",
        help=f"start from a YAML file or a shipped config: {', '.join(shipped_configs())}",
    )
    parser.add_argument(
        "--show-config", dest="cfg", action="store_true", help="print every key's value, and exit"
    )
    parser.add_argument("--cfg", choices=("job",), help="Hydra's spelling of --show-config")


def parse_arguments(parser: argparse.ArgumentParser, words: Sequence[str]) -> argparse.Namespace:
    """An unknown flag is named alone. argparse would blame all that follows it too."""
    args, unknown = parser.parse_known_intermixed_args(words)
    flags = [word.partition("=")[0] for word in unknown if word.startswith("-")]
    if flags and hasattr(args, "overrides"):
        key = closest_key(flags[0].lstrip("-").replace("-", "_"))
        hint = f"Did you mean {key}=VALUE?" if key else "Config keys are given as KEY=VALUE."
        parser.exit(2, f"error: There is no flag {printable(flags[0])}. {hint}\n")
    if unknown:
        parser.error(f"unrecognized arguments: {' '.join(flags or unknown)}")
    return args


def load_config(
    args: argparse.Namespace,
    *,
    required: Sequence[str] = ("checkpoint.path", "data.path"),
    infers: bool = False,
) -> Config:
    overrides = for_inference(args.overrides, args.config) if infers else args.overrides
    if args.cfg:
        print(config_yaml(compose_config(overrides, args.config)), end="")
        raise SystemExit(0)
    return compose_config(overrides, args.config, required=required)


def add_limit_argument(
    parser: argparse.ArgumentParser,
    default: str = "256, or more if the model's answers were longer",
) -> None:
    parser.add_argument("--max-new-tokens", type=int, metavar="N", help=f"(default: {default})")


def config_or_launch(
    args: argparse.Namespace, required: Sequence[str] = ALL_PATHS
) -> Config | None:
    """None if the work was done by ranks that it started."""
    config = load_config(args, required=required, infers=True)
    check_flag("--max-new-tokens", args.max_new_tokens, MAX_NEW_TOKENS)
    # `generate` has no such flag, since only a TP group can share its one question.
    asked = (args.nproc_per_node,) if "nproc_per_node" in args else (None, config.mesh.tp)
    if not (ranks := ranks_to_start(*asked)):
        return config
    from tiletune.builder.preflight import preflight

    preflight(config, *world_size(ranks))
    launch(args.command_line, ranks)
    return None


def add_ranks_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--nproc-per-node",
        type=int,
        metavar="N",
        help="ranks to start on this machine (default: one per GPU, or 1 without GPUs)",
    )
