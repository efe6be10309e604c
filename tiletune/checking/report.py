"""What `tiletune check-data` prints."""

import re
from collections import Counter
from collections.abc import Mapping
from itertools import accumulate, groupby
from typing import TypeVar

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from checkpoint.errors import CheckpointError
from checkpoint.spec import ModelSpec, VisionSpec
from tiletune.checking.survey import Survey
from tiletune.data.accounts import describe_columns
from tiletune.data.config import DataConfig
from tiletune.data.mixture import Mixture
from tiletune.data.processing.processor import Prepared, Processor
from tiletune.errors import count, printable
from tiletune.families import architecture_of

Number = TypeVar("Number", int, float)

_QUANTILES = {"min": 0.0, "median": 0.5, "90%": 0.9, "99%": 0.99, "max": 1.0}
_TILE_SIZE_FACTORS = (0.4, 0.6, 0.8, 1.0, 1.2, 1.6, 2.0)  # 224 to 1120 for a 560 px checkpoint
_SHOWN_CHARACTERS = 1200  # of each stretch of a sample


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
        console.print(_spread_table(found))
    if found.sizes:
        layouts = (f"{rows}x{columns}: {n:,}" for (rows, columns), n in found.layouts.most_common())
        console.print(f"Images by tile rows x columns: {', '.join(layouts)}")
        console.print(_resolution_table(found.sizes, processor.architecture.spec, original))
    for sample in found.samples:
        console.print(f"\n{sample.origin}, with the supervised tokens in [[ ]]", style="bold")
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


def _spread_table(found: Survey) -> Table:
    table = _table("per sample", *_QUANTILES, "total")
    measures = {
        "tokens": found.tokens,
        "supervised tokens": found.supervised,
        "images": found.images,
        "tiles": found.tiles,
    }
    for name, counts in measures.items():
        values = [_quantile(counts, fraction) for fraction in _QUANTILES.values()]
        total = sum(value * times for value, times in counts.items())
        table.add_row(name, *(f"{value:,}" for value in (*values, total)))
    return table


def _resolution_table(
    sizes: Counter[tuple[int, int]], spec: ModelSpec, original: VisionSpec
) -> Table:
    table = _table(
        "tile size", "images that lose resolution", "median width kept", "vision tokens per image"
    )
    target, images = spec.vision, sizes.total()
    step = target.tile_step
    others = {max(round(original.tile_size // step * f), 1) * step for f in _TILE_SIZE_FACTORS}
    for tile_size in sorted(others | {target.tile_size, original.tile_size}):
        try:
            resized = spec.resized(tile_size)
        except CheckpointError:
            continue
        architecture = architecture_of(resized)
        kept: Counter[float] = Counter()
        tiles = 0
        for (width, height), times in sizes.items():
            canvas = architecture.canvas(width, height)
            kept[min(max(canvas.width, canvas.height) / max(width, height), 1.0)] += times
            tiles += canvas.tiles * times
        shrunk = images - kept[1.0]
        notes = {original.tile_size: " (checkpoint)", target.tile_size: " (this run)"}
        table.add_row(
            f"{tile_size}{notes.get(tile_size, '')}",
            f"{shrunk:,} of {images:,} ({shrunk / images:.0%})",
            f"{_quantile(+kept, 0.5):.0%}",
            f"{tiles / images * resized.vision.tokens_per_tile:,.0f}",
            style="bold" if tile_size == target.tile_size else None,
        )
    return table


def _highlighted(sample: Prepared, processor: Processor) -> Text:
    """Brackets as well as colour, so that the marks survive a pipe or a log file."""
    text, image = Text(), processor.architecture.chat.image_token
    repeats = re.compile(f"(?:{re.escape(image)}){{4,}}")
    pairs = zip(sample.tokens, sample.supervised, strict=True)
    for supervised, run in groupby(pairs, key=lambda pair: pair[1]):
        piece = printable(processor.decode([token for token, _ in run], keep_special=True))
        piece = repeats.sub(lambda found: f"{image} x {len(found[0]) // len(image)} ", piece)
        if len(piece) > _SHOWN_CHARACTERS:
            piece = f"{piece[: _SHOWN_CHARACTERS // 2]} [...] {piece[-_SHOWN_CHARACTERS // 2 :]}"
        text.append(f"[[{piece}]]" if supervised else piece, "bold green" if supervised else None)
    return text
