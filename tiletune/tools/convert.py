"""The work of `tiletune convert`: converting, verifying and inspecting a checkpoint."""

import shlex
from argparse import Namespace
from collections import Counter
from dataclasses import replace
from math import prod
from pathlib import Path

import torch

from checkpoint.convert import check_destination, convert
from checkpoint.export import check_format
from checkpoint.fingerprint import weights_fingerprint
from checkpoint.formats.gguf.layout import DECODER_FILE, ENCODER_FILE
from checkpoint.hub import once_per_node
from checkpoint.open import describe, find_folder, open_source, refuse_ambiguous
from checkpoint.scale_factor import described_at
from checkpoint.source import Source
from checkpoint.verify import verify
from tiletune.builder.defaults import prompts_notice
from tiletune.display import Display
from tiletune.distributed.heartbeat import set_stage
from tiletune.distributed.mesh import join_ranks
from tiletune.errors import UserError
from tiletune.models.registry import family_of, tensor_shapes


def run_conversion(args: Namespace) -> None:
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


def _check_request(args: Namespace) -> None:
    """The checks that can run before the weights are downloaded."""
    refuse_ambiguous(Path(args.source))
    described = describe(args.source, args.base)
    if not args.destination:
        return
    described = described_at(described, args.scale_factor)
    if args.tile_size is not None:
        described.spec.vision.check_new_size(args.tile_size)
    spec = described.spec.resized(args.tile_size, args.max_tiles, args.numerics, args.max_pixels)
    spec.check_resize_rule(args.resize)
    check_format(spec, args.to, args.meta_shards)
    if args.average_rows and not family_of(spec).hf_layout_tables:
        raise UserError(f"{args.source} has no rows to average. Leave the flag out.")
    for source in (find_folder(args.source, weights=False), described.folder):  # adapter and base
        check_destination(Path(args.destination), source, args.overwrite)


def _convert(source: Source, args: Namespace, display: Display) -> None:
    with display.bar("Converting", len(source.dtypes)) as advance:
        spec = convert(
            source,
            Path(args.destination),
            args.to,
            tile_size=args.tile_size,
            max_tiles=args.max_tiles,
            max_pixels=args.max_pixels,
            scale_factor=args.scale_factor,
            resize=args.resize,
            dtype=None if args.dtype in (None, "q8_0") else getattr(torch, args.dtype),
            q8_0=args.dtype == "q8_0",
            numerics=args.numerics,
            average_rows=args.average_rows,
            meta_shards=args.meta_shards,
            overwrite=args.overwrite,
            progress=lambda done: advance(done, "tensors"),
        )
    is_local = Path(args.source).expanduser().is_dir()
    origin = find_folder(args.source, weights=False) if is_local else args.source
    display.say(
        f"Wrote {args.destination}: {args.to} format, up to {spec.geometry_text}, from {origin}."
    )
    if args.to != "gguf" and (notice := prompts_notice(source.description, Path(args.destination))):
        display.say(notice)
    if args.to == "gguf":
        model, encoder = (str(Path(args.destination, n)) for n in (DECODER_FILE, ENCODER_FILE))
        display.say(f"Serve it: {shlex.join(['llama-server', '-m', model, '--mmproj', encoder])}")
        spec = replace(spec, numerics=source.description.spec.numerics)  # as it was trained
    for notice in family_of(spec).export_notices(args.to, source.description.assets):
        display.say(f"warning: {notice}")


def _verify(source: Source, display: Display) -> None:
    with display.bar("Verifying", len(source.dtypes)) as advance:
        checksummed = verify(source, lambda done: advance(done, "tensors"))
    sums = "the checksums match" if checksummed else "safetensors has no checksums to compare"
    display.say(f"{source.description.folder}: every tensor is present and finite, and {sums}.")


def _facts(source: Source) -> dict[str, str]:
    description = source.description
    spec = description.spec
    text, vision = spec.text, spec.vision
    sizes = {name: prod(shape) for name, shape in tensor_shapes(spec).items()}
    gigabytes = sum(size * source.dtypes[name].itemsize for name, size in sizes.items()) / 1e9
    dtypes = Counter(str(dtype).removeprefix("torch.") for dtype in source.dtypes.values())
    tiles = (
        f"up to {vision.max_tiles} of {vision.tile_size} px, {vision.tokens_per_tile} tokens each"
    )
    return {
        "folder": str(description.folder),
        "format": description.format,
        "family": family_of(spec).title,
        "parameters": f"{sum(sizes.values()):,} ({gigabytes:.3g} GB)",
        "tensors": ", ".join(f"{count} {dtype}" for dtype, count in dtypes.most_common()),
        "decoder": f"{text.layers} layers, width {text.hidden_size}, {text.heads} heads "
        f"({text.kv_heads} key-value), {text.vocab_size:,} tokens",
        "encoder": f"{vision.layers} layers, width {vision.hidden_size}, {vision.heads} heads",
        **({"images": f"up to {spec.geometry_text}"} if vision.is_patch_grid else {"tiles": tiles}),
        **family_of(spec).facts(),
        "numerics": spec.numerics,
        "settings": ", ".join(sorted(description.assets.files)),
        "fingerprint": weights_fingerprint(source),
    }
