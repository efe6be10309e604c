"""What `tiletune check-data` prints."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate, groupby
from typing import TypeVar

import numpy as np
import torch
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from checkpoint.errors import CheckpointError
from checkpoint.spec import ModelSpec, VisionSpec
from tiletune.autotune.memory import Activations, checkpointing_of
from tiletune.config.schema import Config, DataConfig
from tiletune.data.batching.bin_packing import (
    Capacity,
    RowSamples,
    assign_micro_batches,
    shared_flops,
)
from tiletune.data.batching.sampler import BatchOrder
from tiletune.data.batching.shared_images import alike_groups
from tiletune.data.conversation import BadRow
from tiletune.data.dataset import Dataset, Mixture
from tiletune.data.fit_choice import FITS, effects_of, recommended_fit
from tiletune.data.image_fit import fitted_size, square_edge
from tiletune.data.processor import Prepared, Processor, identified
from tiletune.data.sample import Canvas
from tiletune.data.scan import describe_columns
from tiletune.errors import count, gflop_text, printable
from tiletune.models.registry import family_of
from tiletune.tools.check_data.survey import Survey

Number = TypeVar("Number", int, float)

_QUANTILES = {"min": 0.0, "median": 0.5, "90%": 0.9, "99%": 0.99, "max": 1.0}
_TILE_SIZE_FACTORS = (0.4, 0.6, 0.8, 1.0, 1.2, 1.6, 2.0)  # 224 to 1120 for a 560 px checkpoint
_TILE_COUNTS = (1, 2, 4, 9, 16)
_PIXEL_LIMITS = tuple(2**exponent for exponent in range(16, 23))  # 256 x 256 to 2048 x 2048 px
_SHOWN_CHARACTERS = 1200  # of each supervised or unsupervised span
_SAMPLED_ROWS = 1000
_WORTH_A_MENTION = 1.1


def print_report(
    console: Console,
    found: Survey,
    processor: Processor,
    config: DataConfig,
    original: VisionSpec,
) -> None:
    for line in found.findings.faults.lines():
        console.print(printable(line), style="red", soft_wrap=True)
    console.print(printable(_overview(found, config)), soft_wrap=True)
    if found.tokens:
        console.print(_quantile_table(found, original))
    if found.sizes:
        if not original.is_patch_grid:  # nearly every image would have a layout of its own
            layouts = (f"{rows}x{cols}: {n:,}" for (rows, cols), n in found.layouts.most_common())
            console.print(f"Images by tile rows x columns: {', '.join(layouts)}")
        console.print(_fit_table(found, processor))
        console.print(
            f"Recommended: data.image_fit={recommended_fit(processor.family, found.sizes)}"
        )
        console.print(*_resolution_tables(found, processor, original))
    for samples in found.samples:
        names = ("",) if len(samples) == 1 else (", chosen", ", rejected")
        for sample, name in zip(samples, names, strict=True):
            title = f"\n{sample.origin}{name}, with the supervised tokens in [[ ]]"
            console.print(title, style="bold")
            console.print(_highlighted(sample, processor), soft_wrap=True)


def _overview(found: Survey, config: DataConfig) -> str:
    good = sum(found.good)
    lines = [f"{count(good + found.bad, 'row')}: {good:,} good, {found.bad:,} bad."]
    if config.mix and all(found.good):
        sources = list(config.sources().values())
        mixture = Mixture.of(found.good, [source.weight for source in sources])
        lines += (
            f"  {source.path}: {count(rows, 'row')}, {draws / len(mixture):.0%} of an epoch, "
            f"each row {draws / rows:.1f} times"
            for source, rows, draws in zip(sources, found.good, mixture.draws, strict=True)
        )
    if good:
        with_images = sum(contents.with_images for contents in found.contents)
        lines.append(f"Rows with images: {with_images:,} of {good:,}.")
        lines.append(f"Columns: {describe_columns(config, found.contents)}.")
    measured, cut, dropped = found.findings.prepared, found.findings.cut, found.findings.dropped
    if measured < good:
        lines.append(f"What follows is measured on {measured:,} of them.")
    lines.append(f"At data.max_tokens={config.max_tokens}, {cut:,} cut and {dropped:,} dropped.")
    return "\n".join(lines)


def _fit_table(found: Survey, processor: Processor) -> Table:
    table = _table("data.image_fit", "stretched", "area cropped", "resolution kept")
    table.caption, family = "Of the median image, and in brackets the worst", processor.family
    for fit in FITS:
        stretch, cropped, scale = Counter[float](), Counter[float](), Counter[float]()
        for effect, times in effects_of(family, fit, found.sizes).items():
            stretch[effect.stretch] += times
            cropped[effect.cropped] += times
            scale[min(effect.scale, 1)] += times
        table.add_row(
            f"{fit} (this run)" if fit == processor.image_fit else fit,
            f"{_quantile(stretch, 0.5):.1f}x ({max(stretch):.1f}x)",
            f"{_quantile(cropped, 0.5):.0%} ({max(cropped):.0%})",
            f"{_quantile(scale, 0.5):.0%} ({min(scale):.0%})",
            style="bold" if fit == processor.image_fit else None,
        )
    return table


def _quantile(counts: Mapping[Number, int], fraction: float) -> Number:
    values = sorted(counts)
    needed = fraction * sum(counts.values())
    seen = accumulate(counts[value] for value in values)
    return next(value for value, total in zip(values, seen, strict=True) if total >= needed)


def _table(*headers: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD)
    for index, header in enumerate(headers):
        table.add_column(header, justify="right" if index else "left")
    return table


def _quantile_table(found: Survey, vision: VisionSpec) -> Table:
    table = _table("per sample", *_QUANTILES, "total")
    measures = {
        "tokens": found.tokens,
        "supervised tokens": found.supervised,
        "images": found.images,
        "image tokens" if vision.is_patch_grid else "tiles": found.tiles,
    }
    for name, counts in measures.items():
        values = [_quantile(counts, fraction) for fraction in _QUANTILES.values()]
        total = sum(value * times for value, times in counts.items())
        table.add_row(name, *(f"{value:,}" for value in (*values, total)))
    return table


def _resolution_tables(found: Survey, processor: Processor, original: VisionSpec) -> list[Table]:
    spec = processor.family.spec
    target, step = spec.vision, spec.vision.tile_step
    sizes = {max(round(original.tile_size // step * f), 1) * step for f in _TILE_SIZE_FACTORS}
    choices = {"tile_size": sizes, "max_tiles": _TILE_COUNTS, "max_pixels": _PIXEL_LIMITS}
    tables = []
    for key in (name.removeprefix("model.") for name in spec.geometry):
        table = _table(
            key.replace("_", " "),
            "images that lose resolution",
            "median width kept",
            "GFLOP per image",
        )
        released, own = getattr(original, key), getattr(target, key)
        notes = {released: " (checkpoint)", own: " (this run)"}
        for value in sorted({*choices[key], released, own}):
            with suppress(CheckpointError):
                if key == "tile_size":
                    target.check_new_size(value if value != released else own)
                cells = _resolution_cells(found, spec.resized(**{key: value}), processor.added_fit)
                style = "bold" if value == own else None
                table.add_row(f"{value}{notes.get(value, '')}", *cells, style=style)
        tables.append(table)
    return tables


def _resolution_cells(found: Survey, spec: ModelSpec, fit: str | None) -> tuple[str, ...]:
    """The GFLOP are those of a forward pass over one image and a text of median length."""
    family, images = family_of(spec), found.sizes.total()
    kept, canvases = Counter[float](), Counter[Canvas]()
    for size, times in found.sizes.items():
        canvas = family.canvas(*fitted_size(size, fit))
        edge = square_edge(size, fit) if fit else max(size)
        kept[min(max(canvas.width, canvas.height) / edge, 1.0)] += times
        canvases[canvas._replace(width=0, height=0)] += times
    text, flops = _quantile(found.text_tokens, 0.5), 0
    for canvas, times in canvases.items():
        tokens = text + family.image_text(canvas).count(family.chat.image_token)
        flops += times * family.forward_flops(tokens, [canvas])
    shrunk = images - kept[1.0]
    return (
        f"{shrunk:,} of {images:,} ({shrunk / images:.0%})",
        f"{_quantile(+kept, 0.5):.0%}",
        gflop_text(flops / images / 1e9),
    )


def _highlighted(sample: Prepared, processor: Processor) -> Text:
    """Brackets as well as colour, so that the marks survive a pipe or a log file."""
    text, image = Text(), processor.family.chat.image_token
    repeats = re.compile(f"(?:{re.escape(image)}){{4,}}")
    pairs = zip(sample.tokens, sample.supervised, strict=True)
    for supervised, run in groupby(pairs, key=lambda pair: pair[1]):
        piece = printable(processor.decode([token for token, _ in run], keep_special=True))
        piece = repeats.sub(lambda found: f"{image} x {len(found[0]) // len(image)} ", piece)
        if len(piece) > _SHOWN_CHARACTERS:
            piece = f"{piece[: _SHOWN_CHARACTERS // 2]} [...] {piece[-_SHOWN_CHARACTERS // 2 :]}"
        text.append(f"[[{piece}]]" if supervised else piece, "bold green" if supervised else None)
    return text


def grouping_notice(dataset: Dataset, processor: Processor, config: Config) -> str:
    samples, train = np.arange(len(dataset)), config.train
    groups = alike_groups(dataset, samples)
    if not (repeats := np.count_nonzero(groups != samples)):
        return "No two rows show the same images, so data.group_by_image would save nothing."
    order = BatchOrder(samples, train.batch_size, train.seed if config.data.shuffle else None)
    apart, together = (
        list(_batches(dataset, processor, way)) for way in (order, replace(order, groups=groups))
    )
    size = train.micro_batch_size if isinstance(train.micro_batch_size, int) else train.batch_size
    spec, trains = processor.family.spec, "encoder" in train.trainable
    activations = Activations(config, spec, torch.bfloat16, checkpointing_of(config, spec), trains)
    limit = Capacity(activations.sample_bytes, rows=size) if trains else size
    before, after = (_flops_per_row(batches, processor, limit) for batches in (apart, together))
    least = _flops_per_row(together, processor, train.batch_size)
    notice = (
        f"{repeats:,} of {len(samples):,} rows show an earlier row's images. A row's forward pass "
        f"takes {gflop_text(before / 1e9)} GFLOP, and {gflop_text(after / 1e9)} with "
        "data.group_by_image=true: "
        f"{before / after:.1f}x less."
    )
    if after > _WORTH_A_MENTION * least:
        notice += f" With a larger train.micro_batch_size too, up to {before / least:.1f}x."
    return notice


def _batches(
    dataset: Dataset, processor: Processor, order: BatchOrder
) -> Iterator[list[RowSamples]]:
    for step in range(min(order.steps_per_epoch, -(-_SAMPLED_ROWS // order.batch_size))):
        batch: list[RowSamples] = []
        for index in order.batch(step + 1):
            with suppress(BadRow):
                if samples := processor.prepare_samples(dataset[index]):
                    batch.append(list(map(identified, samples)))
        yield batch


def _flops_per_row(
    batches: list[list[RowSamples]], processor: Processor, limit: int | Capacity
) -> float:
    family = processor.family
    flops = sum(
        shared_flops([sample for row in members for sample in batch[row]], family)
        for batch in batches
        for [members] in assign_micro_batches(batch, family, 1, limit)
    )
    return max(flops, 1) / max(sum(map(len, batches)), 1)
