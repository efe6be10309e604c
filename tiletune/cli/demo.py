"""tiletune demo: the whole product, on a tiny model offline or on a real one."""

import argparse
import os
from importlib.util import find_spec
from pathlib import Path

from tiletune.cli.launch import launch, ranks_to_start
from tiletune.errors import UserError

_STEPS, _REAL_STEPS = 200, 60


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--output-dir",
        type=Path,
        default=Path("tiletune-demo"),
        metavar="DIR",
        help="where the model, the data and the runs go (default: %(default)s)",
    )
    parser.add_argument(
        "--steps",
        type=int,
        metavar="N",
        help=f"training steps at each tile size (default: {_STEPS}, or {_REAL_STEPS} with --real)",
    )
    parser.add_argument(
        "--real",
        action="store_true",
        help="download SmolVLM-256M (513 MB) and resize that, in about ten minutes on 2 cores",
    )


def run(args: argparse.Namespace) -> None:
    if args.steps is not None and args.steps < 1:
        raise UserError(f"--steps is {args.steps}. Use 1 or more.")
    if args.real:
        from tiletune.tools.demo.tour import take_real_tour

        take_real_tour(args.output_dir, args.steps or _REAL_STEPS)
        return
    if find_spec("sklearn") is None:
        raise UserError("The demo's digits come with a package. Run `pip install scikit-learn`.")
    if ranks := ranks_to_start(2):
        import torch

        if torch.cuda.device_count() < ranks:
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
        launch(args.command_line, ranks)
    else:
        from tiletune.tools.demo.tour import take_tour

        take_tour(args.output_dir, args.steps or _STEPS)
