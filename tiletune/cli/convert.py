"""`tiletune convert`. torch is imported late, so that --help and a wrong flag answer at once."""

import shlex
from argparse import ArgumentParser, Namespace
from collections import Counter
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING, get_args

from checkpoint.spec import Numerics, ResizeRule
from tiletune.errors import UserError

if TYPE_CHECKING:
    from checkpoint.source import Source
    from tiletune.display import Display

_WRITING_OPTIONS = (
    *("to", "tile_size", "max_tiles", "resize", "dtype", "numerics"),
    *("average_rows", "meta_shards", "overwrite"),
)


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="SRC", help="a checkpoint of any format, a run's folder, or a hub id")
    add("destination", metavar="DST", nargs="?", help="the folder to write")
    add("--to", choices=("hf", "meta", "torchtune", "dcp", "gguf"), help="the format of DST")
    add("--tile-size", type=int, metavar="N", help="resize the position tables to N-pixel tiles")
    add("--max-tiles", type=int, metavar="N", help="resize them to at most N tiles per image")
    add(
        "--resize", choices=get_args(ResizeRule), help="the rule for the tables (default: the best)"
    )
    add("--dtype", choices=("bfloat16", "float16", "float32"), help="default: that of SRC")
    add("--numerics", choices=get_args(Numerics), help="what to record; no weight changes")
    add("--average-rows", action="store_true", help="average tile-table rows that fit no grid")
    add("--meta-shards", type=int, metavar="N", help="default: 1, or 8 for the 90B")
    add("--base", metavar="BASE", help="for an adapter: the model to use, not the one it names")
    add("--timeout", type=float, default=900, metavar="S", help="seconds without any progress")
    add("--overwrite", action="store_true", help="replace the checkpoint at DST")
    add("--inspect", action="store_true", help="describe SRC, or DST once it is written")
    add("--verify", action="store_true", help="read all of SRC, and of DST, to find damage")


def run(args: Namespace) -> None:
    _check_arguments(args)

    import torch

    from checkpoint.hub import once_per_node
    from checkpoint.open import open_source
    from tiletune.display import Display
    from tiletune.distributed.heartbeat import set_stage
    from tiletune.distributed.mesh import join_ranks

    display = Display.of_rank()
    with join_ranks(torch.device("cpu"), args.timeout):
        once_per_node(lambda: _check_request(args))
        set_stage(f"converting or reading {args.source}")
        source = open_source(args.source, args.base)
        if args.verify:
            _verify(source, display)
        if args.destination:
            _convert(source, args, display)
            if args.verify or args.inspect:
                source = open_source(args.destination)
            if args.verify:
                _verify(source, display)
        if args.inspect:
            display.facts(_facts(source))


def _check_arguments(args: Namespace) -> None:
    if args.destination is None:
        writes = any(getattr(args, option) for option in _WRITING_OPTIONS)
        if writes or not (args.inspect or args.verify):
            raise UserError("Give DST and --to to convert, or only --inspect or --verify.")
    elif args.to is None:
        raise UserError("Say which format to write: --to hf, meta, torchtune, dcp or gguf.")
    elif args.to == "gguf" and (args.inspect or args.verify):
        raise UserError("tiletune does not read GGUF. Run --inspect or --verify on SRC alone.")
    elif args.meta_shards is not None and args.to != "meta":
        raise UserError("--meta-shards applies only to --to meta. Leave it out.")
    if not args.timeout > 0:
        raise UserError(f"--timeout is {args.timeout}. Give a number of seconds above 0.")


def _check_request(args: Namespace) -> None:
    """Before a download of the weights."""
    from checkpoint.convert import check_destination
    from checkpoint.export import check_format
    from checkpoint.locate import find_folder, refuse_ambiguous
    from checkpoint.open import describe
    from tiletune.models.registry import family_of

    refuse_ambiguous(Path(args.source))
    described = describe(args.source, args.base)
    if not args.destination:
        return
    if args.tile_size is not None:
        described.spec.vision.check_new_size(args.tile_size)
    spec = described.spec.resized(args.tile_size, args.max_tiles, args.numerics)
    check_format(spec, args.to, args.meta_shards)
    family_of(spec).resize_rule(args.resize, described.spec)
    if args.average_rows and not family_of(spec).relaid_tables:
        raise UserError(f"{args.source} has no rows to average. Leave the flag out.")
    for source in (find_folder(args.source, weights=False), described.folder):  # adapter and base
        check_destination(Path(args.destination), source, args.overwrite)


def _convert(source: "Source", args: Namespace, display: "Display") -> None:
    import torch

    from checkpoint.convert import convert
    from checkpoint.formats.gguf.layout import DECODER_FILE, ENCODER_FILE
    from checkpoint.locate import find_folder
    from tiletune.builder.defaults import prompts_notice
    from tiletune.models.registry import family_of

    with display.bar("Converting", len(source.dtypes)) as advance:
        spec = convert(
            source,
            Path(args.destination),
            args.to,
            tile_size=args.tile_size,
            max_tiles=args.max_tiles,
            resize=args.resize,
            dtype=args.dtype and getattr(torch, args.dtype),
            numerics=args.numerics,
            average_rows=args.average_rows,
            meta_shards=args.meta_shards,
            overwrite=args.overwrite,
            progress=lambda done: advance(done, "tensors"),
        )
    vision, is_local = spec.vision, Path(args.source).expanduser().is_dir()
    origin = find_folder(args.source, weights=False) if is_local else args.source
    display.say(
        f"Wrote {args.destination}: {args.to} format, "
        f"up to {vision.max_tiles} tiles of {vision.tile_size} px, from {origin}."
    )
    if args.to != "gguf" and (notice := prompts_notice(source.description, Path(args.destination))):
        display.say(notice)
    if args.to == "gguf":
        model, encoder = (str(Path(args.destination, n)) for n in (DECODER_FILE, ENCODER_FILE))
        display.say(f"Serve it: {shlex.join(['llama-server', '-m', model, '--mmproj', encoder])}")
    for notice in family_of(spec).export_notices(args.to):
        display.say(f"warning: {notice}")


def _verify(source: "Source", display: "Display") -> None:
    from checkpoint.verify import verify

    with display.bar("Verifying", len(source.dtypes)) as advance:
        checksummed = verify(source, lambda done: advance(done, "tensors"))
    sums = "the checksums match" if checksummed else "safetensors has no checksums to compare"
    display.say(f"{source.description.folder}: every tensor is present and finite, and {sums}.")


def _facts(source: "Source") -> dict[str, str]:
    from checkpoint.fingerprint import weights_fingerprint
    from tiletune.models.registry import family_of, tensor_shapes

    description = source.description
    spec = description.spec
    text, vision = spec.text, spec.vision
    sizes = {name: prod(shape) for name, shape in tensor_shapes(spec).items()}
    gigabytes = sum(size * source.dtypes[name].itemsize for name, size in sizes.items()) / 1e9
    dtypes = Counter(str(dtype).removeprefix("torch.") for dtype in source.dtypes.values())
    return {
        "folder": str(description.folder),
        "format": description.format,
        "family": family_of(spec).title,
        "parameters": f"{sum(sizes.values()):,} ({gigabytes:.3g} GB)",
        "tensors": ", ".join(f"{count} {dtype}" for dtype, count in dtypes.most_common()),
        "decoder": f"{text.layers} layers, width {text.hidden_size}, {text.heads} heads "
        f"({text.kv_heads} key-value), {text.vocab_size:,} tokens",
        "encoder": f"{vision.layers} layers, width {vision.hidden_size}, {vision.heads} heads",
        "tiles": f"up to {vision.max_tiles} of {vision.tile_size} px, "
        f"{vision.tokens_per_tile} tokens each",
        **family_of(spec).facts(),
        "numerics": spec.numerics,
        "settings": ", ".join(sorted(description.assets.files)),
        "fingerprint": weights_fingerprint(source),
    }
