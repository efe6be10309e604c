"""Mllama's position tables: their two layouts, and their resize. docs/resizing.md has the rules."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from math import dist, log

import torch
from torch import Tensor

from checkpoint.resize import Channels, select_positions
from checkpoint.source import Description, Source, WrappedSource
from checkpoint.spec import ResizeRule
from checkpoint.storage.regions import Region, Segment, Segments
from tiletune.distributed.collectives import all_gather_objects, all_or_none, rank_and_size
from tiletune.distributed.shards import Shape, Slices, full_slices, shape_of
from tiletune.models.mllama.config import (
    Cell,
    MllamaSpec,
    MllamaVision,
    aspect_ratios,
    slots_of_cells,
    unused_cells,
    used_cells,
)
from tiletune.models.mllama.keys import LOCAL_TABLE, TILE_TABLES, TILED_TABLE

# The weight of a stand-in for an unknown cell. It counts only where no known cell is in reach.
_STAND_IN_WEIGHT = 2.0**-60


def table_shapes(vision: MllamaVision) -> dict[str, Shape]:
    tiles = vision.max_tiles
    rows = tiles if vision.table_layout == "grid" else len(aspect_ratios(tiles)) + 1
    tokens = {name: vision.tokens_per_tile if name == TILED_TABLE else 1 for name in TILE_TABLES}
    return {name: (rows, tiles, count, vision.hidden_size) for name, count in tokens.items()}


def table_segments(regions: Mapping[str, Region], vision: MllamaVision) -> Segments:
    """Segments in Hugging Face's files. A grid cell is read from one copy, and written to all."""
    segments = {}
    for name, shape in table_shapes(replace(vision, table_layout="rows")).items():
        rows = regions[name].unflattened(shape)
        segments[name] = [Segment(full_slices(shape), (rows,))]
        if vision.table_layout == "grid":
            segments[name] = [
                Segment(tile_slices(*cell, shape), tuple(rows[tile_slices(*s, shape)] for s in at))
                for cell, at in slots_of_cells(vision.max_tiles).items()
            ]
    return segments


def as_rows(table: torch.Tensor) -> torch.Tensor:
    """A tile table in either layout, as rows. Only a grid is square."""
    max_tiles = table.shape[1]
    if len(table) != max_tiles:
        return table
    ratios = aspect_ratios(max_tiles)
    rows = table.new_zeros(len(ratios) + 1, *table.shape[1:])
    for index, (height, width) in enumerate(ratios, start=1):
        rows[index, : height * width] = table[:height, :width].flatten(0, 1)
    return rows


def rows_fit_grid(source: Source) -> bool:
    """Collective. Whether a grid would give these rows back bit for bit."""
    max_tiles = MllamaSpec.of(source.description).vision.max_tiles
    copies = list(slots_of_cells(max_tiles).values())
    slots = product(range(len(aspect_ratios(max_tiles)) + 1), range(max_tiles))
    padding = sorted(set(slots).difference(*copies))

    def fits(read: Callable[[Cell], torch.Tensor]) -> bool:
        for first, *others in copies:
            bits = read(first)
            if not all(torch.equal(bits, read(other)) for other in others):
                return False
        return _all_zero(read, padding)

    return _holds_for_all_tables(source, fits)


def unused_cells_are_zero(source: Source) -> bool:
    """Collective. Zero cells mean that a converter filled them in, and they were never trained."""
    unused = unused_cells(MllamaSpec.of(source.description).vision.max_tiles)
    return _holds_for_all_tables(source, lambda read: _all_zero(read, unused))


def _all_zero(read: Callable[[Cell], torch.Tensor], cells: Iterable[Cell]) -> bool:
    return not any(read(cell).any() for cell in cells)


def _holds_for_all_tables(
    source: Source, test: Callable[[Callable[[Cell], torch.Tensor]], bool]
) -> bool:
    """Collective. Each rank tests the bytes of its own slice of every tile's tokens."""
    rank, size = rank_and_size()
    shapes = table_shapes(MllamaSpec.of(source.description).vision)

    def holds(name: str) -> bool:
        tokens, hidden_size = shapes[name][2:]
        own = (slice(tokens * rank // size, tokens * (rank + 1) // size), slice(0, hidden_size))

        def read(cell: Cell) -> torch.Tensor:
            slices = tile_slices(*cell, shapes[name])[:2] + own
            return source.read(name, slices).flatten().contiguous().view(torch.uint8)

        return 0 in shape_of(own) or test(read)

    with all_or_none():
        verdict = all(holds(name) for name in reversed(TILE_TABLES))  # the small ones first
    return all(all_gather_objects(verdict))


@dataclass(frozen=True)
class AveragedGrid(WrappedSource):
    """A source's rows as a grid. A cell is the mean of its copies; padding slots are dropped."""

    @property
    def description(self) -> Description:
        original = self.base.description
        return replace(original, spec=MllamaSpec.of(original).with_tables("grid"))

    def read(self, name: str, slices: Slices) -> torch.Tensor:
        if name not in TILE_TABLES:
            return self.base.read(name, slices)
        rows, columns, *inner = slices
        grid = torch.zeros(shape_of(slices), dtype=self.dtypes[name], device="cpu")
        max_tiles = MllamaSpec.of(self.description).vision.max_tiles
        for (row, column), slots in slots_of_cells(max_tiles).items():
            if rows.start <= row < rows.stop and columns.start <= column < columns.stop:
                first, *others = (
                    self.base.read(name, (slice(i, i + 1), slice(j, j + 1), *inner))[0, 0]
                    for i, j in slots
                )
                grid = grid.to(first.dtype)  # a resumable checkpoint stores more than it exports
                total = sum(others, first.double())  # exact, so equal copies come back unchanged
                grid[row - rows.start, column - columns.start] = total / len(slots)
        return grid


def tile_slices(first: int, second: int, shape: tuple[int, ...]) -> Slices:
    """One tile of a tile table: a grid's cell, or a slot of an aspect ratio's row."""
    return (slice(first, first + 1), slice(second, second + 1), *full_slices(shape[2:]))


def resize_table(
    name: str,
    table: Tensor,
    old: MllamaVision,
    new: MllamaVision,
    rule: ResizeRule,
    channels: Channels,
) -> Tensor:
    """`table` and the result are fp32, and hold only this rank's channels."""
    tokens = new.tokens_per_tile if name in (LOCAL_TABLE, TILED_TABLE) else 1
    # A rule that selects patches does so within each tile. The grid of tiles is still interpolated.
    if tokens > 1:
        patches = select_positions(table[..., 1:, :], new.patches_per_side, rule)
        table = table if patches is None else torch.cat([table[..., :1, :], patches], dim=-2)
    if name == LOCAL_TABLE:
        return _resize_tiles(table[None, None], (1, 1), tokens, channels)[0, 0]
    if old.table_layout == "rows":
        return _resize_rows(table, new.max_tiles, tokens, channels)
    if old.all_cells_known:
        return _resize_tiles(table, (new.max_tiles, new.max_tiles), tokens, channels)
    return _resize_partial_grid(table, new.max_tiles, tokens, channels)


def _resize_tiles(tiles: Tensor, grid: tuple[int, int], tokens: int, channels: Channels) -> Tensor:
    """[rows, columns, old tokens, channels] -> [*grid, tokens, channels]"""
    return channels.resize_tiles(tiles, grid, prefix_tokens=1, tokens=tokens)


def _resize_partial_grid(table: Tensor, max_tiles: int, tokens: int, channels: Channels) -> Tensor:
    """A weighted mean of the known cells. The cells that no aspect ratio reads stay zero."""
    known = used_cells(len(table))
    weights = torch.ones((*table.shape[:3], 1), dtype=table.dtype, device=table.device)
    for cell in unused_cells(len(table)):
        table[cell] = table[min(known, key=partial(dist, cell))] * _STAND_IN_WEIGHT
        weights[cell] = _STAND_IN_WEIGHT
    grid = (max_tiles, max_tiles)
    resized = _resize_tiles(table, grid, tokens, channels)
    resized /= _resize_tiles(weights, grid, tokens, Channels(1, None))
    for cell in unused_cells(max_tiles):
        resized[cell] = 0
    return resized


def _resize_rows(table: Tensor, max_tiles: int, tokens: int, channels: Channels) -> Tensor:
    """Each aspect ratio's tiles are a canvas of their own, and so is each padding slot."""
    old_tiles = table.shape[1]
    old_ratios, ratios = aspect_ratios(old_tiles), aspect_ratios(max_tiles)
    resized = table.new_empty(len(ratios) + 1, max_tiles, tokens, table.shape[-1])
    for row, ratio in zip(resized, [None, *ratios], strict=True):
        used, padding = 0, table[0]  # id 0 is all padding
        if ratio is not None:
            nearest = _most_alike(ratio, old_ratios)
            old_row = table[old_ratios.index(nearest) + 1]
            tiles = old_row[: nearest[0] * nearest[1]].unflatten(0, nearest)
            used = ratio[0] * ratio[1]
            row[:used] = _resize_tiles(tiles, ratio, tokens, channels).flatten(0, 1)
            padding = old_row if nearest == ratio else padding
        for slot in range(used, max_tiles):
            tile = padding[slot] if slot < old_tiles else table[0, -1]
            row[slot] = _resize_tiles(tile[None, None], (1, 1), tokens, channels)[0, 0]
    return resized


def _most_alike(ratio: tuple[int, int], ratios: Sequence[tuple[int, int]]) -> tuple[int, int]:
    """The ratio itself, or else the one that needs the least stretching."""
    return min(ratios, key=lambda old: log(ratio[0] / old[0]) ** 2 + log(ratio[1] / old[1]) ** 2)
