"""`tiletune convert`. torch is imported late, so that --help and a wrong flag answer at once."""

from argparse import ArgumentParser, Namespace
from typing import get_args

from checkpoint.spec import Numerics, ResizeRule
from tiletune.errors import UserError

_WRITING_OPTIONS = (
    *("to", "tile_size", "max_tiles", "max_pixels", "scale_factor", "resize", "dtype"),
    *("numerics", "average_rows", "meta_shards", "overwrite"),
)


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="SRC", help="a checkpoint of any format, a run's folder, or a hub id")
    add("destination", metavar="DST", nargs="?", help="the folder to write")
    add("--to", choices=("hf", "meta", "torchtune", "dcp", "gguf"), help="the format of DST")
    add("--tile-size", type=int, metavar="N", help="resize the position tables to N-pixel tiles")
    add("--max-tiles", type=int, metavar="N", help="resize them to at most N tiles per image")
    add("--max-pixels", type=int, metavar="N", help="for a model with no tiles: an image's limit")
    add("--scale-factor", type=int, metavar="N", help="make an image token of N x N patches")
    add(
        "--resize", choices=get_args(ResizeRule), help="the rule for the tables (default: the best)"
    )
    add("--dtype", choices=("bfloat16", "float16", "float32", "q8_0"), help="default: that of SRC")
    add("--numerics", choices=get_args(Numerics), help="what to record; no weight changes")
    add("--average-rows", action="store_true", help="average tile-table rows that fit no grid")
    add("--meta-shards", type=int, metavar="N", help="default: 1, or 8 for the 90B")
    add("--base", metavar="BASE", help="for an adapter: the model to use, not the one it names")
    add("--timeout", type=float, default=900, metavar="S", help="seconds without any progress")
    add("--overwrite", action="store_true", help="replace the checkpoint at DST")
    add("--inspect", action="store_true", help="describe SRC, or DST once it is written")
    add("--verify", action="store_true", help="read all of SRC, and of DST, to find damage")


def run(args: Namespace) -> None:
    if args.destination is None:
        writes = any(getattr(args, option) for option in _WRITING_OPTIONS)
        if writes or not (args.inspect or args.verify):
            raise UserError("Give DST and --to to convert, or only --inspect or --verify.")
    elif args.to is None:
        raise UserError("Say which format to write: --to hf, meta, torchtune, dcp or gguf.")
    elif args.to == "gguf" and (args.inspect or args.verify):
        raise UserError("tiletune does not read GGUF. Run --inspect or --verify on SRC alone.")
    elif args.dtype == "q8_0" and args.to != "gguf":
        raise UserError("Only GGUF holds q8_0. Use --to gguf, or another --dtype.")
    elif args.meta_shards is not None and args.to != "meta":
        raise UserError("--meta-shards applies only to --to meta. Leave it out.")
    if not args.timeout > 0:
        raise UserError(f"--timeout is {args.timeout}. Give a number of seconds above 0.")

    from tiletune.tools.convert import run_conversion

    run_conversion(args)
