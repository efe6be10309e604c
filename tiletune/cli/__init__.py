"""The `tiletune` command."""

import argparse
import importlib
import sys
from collections.abc import Sequence

from tiletune.cli.arguments import parse_arguments
from tiletune.exiting import clean_exit

_COMMANDS = {
    "train": "Fine-tune a checkpoint, or resume a run.",
    "convert": "Convert, resize, inspect or verify a checkpoint.",
    "check-data": "Check a dataset and show how it is tokenized and tiled.",
    "generate": "Answer a prompt about images.",
    "eval": "Measure loss, exact match, ANLS, CER and WER on a dataset.",
    "predict": "Answer every row of a dataset, or every image of a folder.",
    "compare": "Set runs or evaluations side by side, and plot accuracy against cost.",
    "plan": "Predict a run's memory and traffic from config.json alone.",
    "demo": "Resize and fine-tune a tiny model offline, or a real one.",
}


def main(argv: Sequence[str] | None = None) -> None:
    arguments = list(sys.argv[1:] if argv is None else argv)
    name = _choose_command(arguments[:1])
    command = importlib.import_module(f"tiletune.cli.{name.replace('-', '_')}")
    parser = argparse.ArgumentParser(prog=f"tiletune {name}", description=_COMMANDS[name])
    command.add_arguments(parser)
    args = parse_arguments(parser, arguments[1:])
    args.command_line = arguments  # for commands that start themselves again on several ranks
    with clean_exit():
        command.run(args)


def _choose_command(arguments: list[str]) -> str:
    parser = argparse.ArgumentParser(
        prog="tiletune",
        description="Fine-tune Llama vision models on FSDP x TP meshes, at any image resolution.",
        epilog="`tiletune COMMAND --help` describes one command, and --version names the release.",
    )
    if arguments == ["--version"]:
        from importlib.metadata import version  # slow to import

        print("tiletune", version("tiletune"))
        parser.exit()
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in _COMMANDS.items():
        commands.add_parser(name, help=summary)
    return str(parser.parse_args(arguments or ["--help"]).command)
