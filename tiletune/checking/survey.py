"""The thorough pass of `tiletune check-data`, which also tokenizes rows and decodes images."""

import os
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from rich.console import Console
from rich.progress import track

from tiletune.data.accounts import Contents, Faults
from tiletune.data.files.row_file import RowFile
from tiletune.data.processing.decoding import decode
from tiletune.data.processing.processor import Prepared, Processor
from tiletune.data.processing.sample import Canvas
from tiletune.data.rows.conversation import BadRow, Conversation, ImageRef, RowProblem

_ROWS_AT_ONCE = 64
_MOST_THREADS = 8  # each may hold a decoded image
_TILING_EXAMPLES = 12
_ROWS_PER_FAULT = 1000


class TilingExample(NamedTuple):
    origin: str
    image: ImageRef
    canvas: Canvas


@dataclass
class Survey:
    contents: list[Contents]  # per dataset
    faults: Faults = field(default_factory=partial(Faults, _ROWS_PER_FAULT))
    measured: int = 0
    cut: int = 0
    dropped: int = 0
    # How often each value occurs, so that memory does not grow with the number of rows.
    tokens: Counter[int] = field(default_factory=Counter)
    supervised: Counter[int] = field(default_factory=Counter)
    images: Counter[int] = field(default_factory=Counter)
    tiles: Counter[int] = field(default_factory=Counter)
    layouts: Counter[tuple[int, int]] = field(default_factory=Counter)
    sizes: Counter[tuple[int, int]] = field(default_factory=Counter)
    samples: list[Prepared] = field(default_factory=list)
    tiling_examples: list[TilingExample] = field(default_factory=list)

    @property
    def good(self) -> list[int]:
        return [contents.rows for contents in self.contents]

    @property
    def bad(self) -> int:
        return self.faults.total()


class _Measured(NamedTuple):
    prepared: Prepared | None
    sizes: list[tuple[int, int]]


def survey(
    sources: list[list[RowFile]],
    processor: Processor,
    measure: int | None,
    show: int,
) -> Survey:
    found = Survey([Contents() for _ in sources])
    for source, files in enumerate(sources):
        rows = sum(map(len, files))
        stride = max(rows * len(sources) // measure, 1) if measure else 1
        wanted = show * (source + 1) // len(sources)
        outcomes = _outcomes(files, processor, stride)
        console = Console(stderr=True)
        hidden = not console.is_terminal
        shown = track(outcomes, "Checking", rows, console=console, transient=True, disable=hidden)
        for index, (row, outcome) in enumerate(shown):
            if isinstance(row, BadRow):
                found.faults.add((source, 0, index), row)
                continue
            found.contents[source].add(row, bool(row.images))
            if outcome is not None:
                _add(found, outcome)
                if outcome.prepared and len(found.samples) < wanted:
                    found.samples.append(outcome.prepared)
    return found


def _outcomes(
    files: list[RowFile], processor: Processor, stride: int
) -> Iterator[tuple[Conversation | BadRow, _Measured | None]]:
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as pool:
        for file in files:
            rows = enumerate(file.table.rows(0, len(file)))
            examine = partial(_examine, file, processor, stride)
            while batch := list(islice(rows, _ROWS_AT_ONCE)):
                # Threads pay only where images are decoded.
                yield from (pool.map if stride < _ROWS_AT_ONCE else map)(examine, batch)


def _examine(
    file: RowFile, processor: Processor, stride: int, numbered: tuple[int, Any]
) -> tuple[Conversation | BadRow, _Measured | None]:
    row = file.convert(*numbered)
    if not isinstance(row, Conversation):
        return row, None
    try:
        processor.check(row)
        if numbered[0] % stride:
            return row, None
        prepared = processor.prepare(row)
        images = prepared.images if prepared else []
        return row, _Measured(prepared, [decode(image).size for image in images])
    except RowProblem as problem:
        return BadRow(row.origin, str(problem)), None
    except BadRow as error:
        return error, None


def _add(found: Survey, measured: _Measured) -> None:
    found.measured += 1
    prepared = measured.prepared
    if prepared is None:
        found.dropped += 1
        return
    found.cut += prepared.truncated
    found.tokens[len(prepared.tokens)] += 1
    found.supervised[sum(prepared.supervised)] += 1
    found.images[len(prepared.images)] += 1
    found.tiles[sum(canvas.tiles for canvas in prepared.canvases)] += 1
    found.sizes.update(measured.sizes)
    for image, canvas in zip(prepared.images, prepared.canvases, strict=True):
        found.layouts[canvas.rows, canvas.columns] += 1
        # Two of each layout show more than the first dozen images would.
        is_new = found.layouts[canvas.rows, canvas.columns] <= 2
        if is_new and len(found.tiling_examples) < _TILING_EXAMPLES:
            found.tiling_examples.append(TilingExample(prepared.origin, image, canvas))
