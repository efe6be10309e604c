"""tiletune train: recipes/finetune.py, from an installed package."""

import argparse
import gc
import os
from pathlib import Path

from tiletune.cli.arguments import ALL_PATHS, add_config_arguments, add_ranks_argument, load_config
from tiletune.cli.launch import launch, ranks_to_start, run_finetune_here, world_size
from tiletune.config.load import config_yaml
from tiletune.errors import UserError

_KILLED_BY_A_SIGNAL = 128  # plus its number


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    add_ranks_argument(parser)
    parser.add_argument(
        "--multirun",
        "-m",
        action="store_true",
        help="train each combination of values such as model.tile_size=192,256 into its own "
        "folder under output_dir",
    )
    parser.epilog = (
        "checkpoint.path, data.path and output_dir are required. "
        "The same command on the same output_dir resumes."
    )


def run(args: argparse.Namespace) -> None:
    if args.multirun:
        _sweep(args)
        return
    config = load_config(args, required=ALL_PATHS)
    if ranks := ranks_to_start(args.nproc_per_node):
        from tiletune.builder.preflight import preflight

        preflight(config, *world_size(ranks), trains=True)
    _train([f"--config={args.config}", *args.overrides], ranks)


def _train(arguments: list[str], ranks: int) -> None:
    if ranks:
        launch(["train", *arguments], ranks)
    else:
        run_finetune_here(arguments)


def _sweep(args: argparse.Namespace) -> None:
    from tiletune.tools.sweep import plan_sweep

    runs = plan_sweep(args.overrides, args.config, () if args.cfg else ALL_PATHS)
    if args.cfg:
        print("---\n".join(config_yaml(swept.config) for swept in runs), end="")
        return

    from checkpoint.open import holds_model
    from checkpoint.run_layout import RECORD
    from tiletune.builder.preflight import preflight
    from tiletune.data.files.discovery import find_files, is_hub_id
    from tiletune.data.files.image_list import list_images
    from tiletune.display import Display
    from tiletune.distributed.mesh import launched_ranks
    from tiletune.tools.compare.entries import read_entries
    from tiletune.tools.compare.report import show_comparison

    ranks = ranks_to_start(args.nproc_per_node)
    folders = [Path(swept.config.output_dir).expanduser() for swept in runs]
    for swept, folder in zip(runs, folders, strict=True):  # now, and not hours into the sweep
        if (folder.parent / RECORD).exists() or holds_model(folder.parent):
            raise UserError(f"{folder.parent} holds a run or a model. Choose another output_dir.")
        distills = swept.config.train.objective == "distill"
        for key, source in swept.config.data.sources().items():
            if not (is_hub_id(source.path) or (distills and list_images(key, source))):
                find_files(key, source)
        preflight(swept.config, *(world_size(ranks) if ranks else launched_ranks()), trains=True)
    display, failed = Display.of_rank(), []
    for number, (swept, folder) in enumerate(zip(runs, folders, strict=True), start=1):
        display.say(f"Run {number} of {len(runs)}: {folder.name}")
        try:
            _train([f"--config={args.config}", *swept.overrides], ranks)
        except SystemExit as ending:
            # One size that runs out of memory should not cost the others their night.
            is_stop = isinstance(ending.code, int) and ending.code > _KILLED_BY_A_SIGNAL
            if is_stop or launched_ranks()[0] > 1:
                raise
            display.say(ending.code if isinstance(ending.code, str) else f"{folder.name} failed.")
            failed.append(folder)
        display.say("")
        gc.collect()  # the last model, before the next is built
    finished = [folder for folder in folders if folder not in failed]
    if finished and os.environ.get("RANK", "0") == "0":
        show_comparison(read_entries(finished), display)
    if failed:
        raise UserError(
            f"{len(failed)} of {len(runs)} runs failed: {', '.join(f.name for f in failed)}. "
            "Their errors are above. The same command resumes them."
        )
