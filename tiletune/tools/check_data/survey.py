"""The statistics and examples that `tiletune check-data` collects from its pass over the rows."""

import os
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from rich.console import Console
from rich.progress import track

from tiletune.data.conversation import ImageRef
from tiletune.data.processor import Prepared, Processor
from tiletune.data.row_file import RowFile
from tiletune.data.sample import Canvas
from tiletune.data.scan import (
    ROWS_AT_ONCE,
    Contents,
    Faults,
    Findings,
    Measured,
    RowCheck,
    row_ranges,
)

_MOST_THREADS = 8  # each may hold a decoded image
_TILING_EXAMPLES = 12
_ROWS_PER_FAULT = 1000


class TilingExample(NamedTuple):
    origin: str
    image: ImageRef
    canvas: Canvas


@dataclass
class Survey:
    findings: Findings
    # Histograms, so that memory does not grow with the number of rows.
    tokens: Counter[int] = field(default_factory=Counter)
    text_tokens: Counter[int] = field(default_factory=Counter)  # of samples with images
    supervised: Counter[int] = field(default_factory=Counter)
    images: Counter[int] = field(default_factory=Counter)
    tiles: Counter[int] = field(default_factory=Counter)
    layouts: Counter[tuple[int, int]] = field(default_factory=Counter)
    sizes: Counter[tuple[int, int]] = field(default_factory=Counter)
    samples: list[list[Prepared]] = field(default_factory=list)
    tiling_examples: list[TilingExample] = field(default_factory=list)

    @property
    def contents(self) -> list[Contents]:
        return [contents for _, contents in sorted(self.findings.contents.items())]

    @property
    def good(self) -> list[int]:
        return [contents.rows for contents in self.contents]

    @property
    def bad(self) -> int:
        return self.findings.faults.total()


def survey(
    sources: list[list[RowFile]], processor: Processor, measure: int | None, show: int
) -> Survey:
    contents = {source: Contents() for source in range(len(sources))}
    found = Survey(Findings(faults=Faults(_ROWS_PER_FAULT), contents=contents))
    sizes = [sum(map(len, files)) for files in sources]
    strides = [max(rows * len(sources) // measure, 1) if measure else 1 for rows in sizes]
    # Threads help only if many of the rows have their images decoded.
    threads = min(os.cpu_count() or 1, _MOST_THREADS) if min(strides) < ROWS_AT_ONCE else 1
    check = RowCheck(sources, processor, strides, threads, decodes=True)
    console = Console(stderr=True)
    hidden = not console.is_terminal
    for source, rows in enumerate(sizes):
        wanted = show * (source + 1) // len(sources)
        outcomes = check.run([b for b in row_ranges(sources) if b.source == source], found.findings)
        shown = track(outcomes, "Checking", rows, console=console, transient=True, disable=hidden)
        for measured in shown:
            if measured and measured.sides:
                _add(found, measured, processor.family.spec.image_token_id)
                if len(found.samples) < wanted:
                    found.samples.append(measured.sides)
    return found


def _add(found: Survey, measured: Measured, image_token: int) -> None:
    (prepared, *_), sizes = measured
    for sample in measured.sides:
        found.tokens[len(sample.tokens)] += 1
        found.supervised[sum(sample.supervised)] += 1
    if prepared.images:
        found.text_tokens[len(prepared.tokens) - prepared.tokens.count(image_token)] += 1
    found.images[len(prepared.images)] += 1
    found.tiles[sum(canvas.tiles for canvas in prepared.canvases)] += 1
    found.sizes.update(sizes)
    for image, canvas in zip(prepared.images, prepared.canvases, strict=True):
        found.layouts[canvas.rows, canvas.columns] += 1
        # Two of each layout show more than the first dozen images would.
        is_new = found.layouts[canvas.rows, canvas.columns] <= 2
        if is_new and len(found.tiling_examples) < _TILING_EXAMPLES:
            found.tiling_examples.append(TilingExample(prepared.origin, image, canvas))
