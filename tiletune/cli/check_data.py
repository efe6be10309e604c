"""`tiletune check-data`: what training would make of a dataset, without reading any weights."""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

from tiletune.cli.arguments import add_config_arguments, load_config
from tiletune.data.chat.template import today
from tiletune.errors import UserError, count, printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument(
        "--show", type=int, default=3, metavar="N", help="print N samples (default: 3)"
    )
    parser.add_argument(
        "--measure",
        type=int,
        metavar="N",
        help="tokenize and decode only about N evenly spaced rows; all rows are still read",
    )
    parser.add_argument(
        "--picture",
        type=Path,
        metavar="FILE",
        help="where to save the picture of the tiling "
        "(default: tiling.png in output_dir, or in a temporary folder)",
    )


def run(args: argparse.Namespace) -> None:
    config = load_config(args)
    if args.show < 0 or (args.measure is not None and args.measure < 1):
        raise UserError("--show takes 0 or more, and --measure 1 or more.")

    from rich.console import Console

    from tiletune.builder.defaults import set_training_defaults
    from tiletune.builder.preflight import describe_source, target_of
    from tiletune.data.dataset import Dataset
    from tiletune.data.fit_choice import stretch_refusal
    from tiletune.data.formats.preference import READERS
    from tiletune.data.processor import Processor
    from tiletune.data.row_file import open_row_files, passed_over
    from tiletune.tools.check_data.picture import save_tiling_picture
    from tiletune.tools.check_data.report import grouping_notice, print_report
    from tiletune.tools.check_data.survey import survey
    from tiletune.training.checks import NO_IMAGES

    sources = open_row_files(config.data, kind=READERS[config.train.objective])
    description = describe_source(config)
    if config.model.tile_size:
        description.spec.vision.check_new_size(config.model.tile_size)
    set_training_defaults(config, description)
    processor = Processor(target_of(description, config), config.data, today())
    processor.check_endings()

    console = Console(highlight=False, markup=False, emoji=False)
    found = survey(sources, processor, args.measure, args.show)
    if others := passed_over(sources):
        console.print(printable(f"The check {others}."), soft_wrap=True)
    print_report(console, found, processor, config.data, description.spec.vision)
    has_images = any(contents.with_images for contents in found.contents)
    if any(found.good) and not has_images and "decoder" not in config.train.trainable:
        console.print(f"\nWarning: training would be refused. {NO_IMAGES}", soft_wrap=True)
    is_unchosen = "data.image_fit" in config.defaulted
    if is_unchosen and (refusal := stretch_refusal(processor, found.sizes)):
        console.print(f"\nWarning: training would be refused. {refusal}", soft_wrap=True)
    if found.sizes and all(found.good) and args.measure is None:  # it reads every image
        good = Dataset(replace(config.data, bad_rows="skip"), sources, found.findings)
        console.print(f"\n{grouping_notice(good, processor, config)}", soft_wrap=True)
    if found.tiling_examples:
        folder = None if args.picture else config.output_dir or tempfile.mkdtemp(prefix="tiletune-")
        picture = args.picture or Path(str(folder), "tiling.png")
        save_tiling_picture(found.tiling_examples, processor, picture)
        console.print(f"\nThe tiling is drawn in {picture}", soft_wrap=True)

    if found.bad and config.data.bad_rows == "stop":
        raise UserError(
            f"{count(found.bad, 'bad row')}, listed above. "
            "Repair them, or set data.bad_rows=skip to train without them."
        )
    for source, rows in zip(config.data.sources().values(), found.good, strict=True):
        if not rows:
            raise UserError(f"{source.path} has no row to train on.")
    if not found.tokens:
        raise UserError(f"Every row is dropped at data.max_tokens={config.data.max_tokens}.")
