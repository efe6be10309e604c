"""tiletune demo: the whole product on a tiny model, offline."""

import argparse
import os
from importlib.util import find_spec
from pathlib import Path

from tiletune.errors import UserError
from tiletune.launch import launch, ranks_to_start


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--output-dir",
        type=Path,
        default=Path("tiletune-demo"),
        metavar="DIR",
        help="where the model, the data and both runs go (default: %(default)s)",
    )
    parser.add_argument(
        "--steps",
        type=int,
        default=300,
        metavar="N",
        help="steps at the first tile size; a third as many follow the resize "
        "(default: %(default)s)",
    )


def run(args: argparse.Namespace) -> None:
    if find_spec("sklearn") is None:
        raise UserError("The demo's digits come with a package. Run `pip install scikit-learn`.")
    if args.steps < 3:
        raise UserError(f"--steps is {args.steps}. Use 3 or more.")
    if ranks := ranks_to_start(2):
        import torch

        if torch.cuda.device_count() < ranks:
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
        launch(args.command_line, ranks)
    else:
        from tiletune.demo.tour import take_tour

        take_tour(args.output_dir, args.steps)
