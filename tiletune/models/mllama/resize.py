"""Position tables at another tile size or tile count. docs/resizing.md states the rules."""

from collections.abc import Sequence
from math import dist, log

import torch
from torch import Tensor

from checkpoint.resize import Channels
from tiletune.models.mllama.config import (
    Cell,
    MllamaVision,
    aspect_ratios,
    unused_cells,
    used_cells,
)
from tiletune.models.mllama.keys import LOCAL_TABLE, TILED_TABLE

# The weight of a stand-in for an unknown cell. It counts only where no known cell is in reach.
_STAND_IN_WEIGHT = 2.0**-60


def resize_table(
    name: str, table: Tensor, old: MllamaVision, new: MllamaVision, channels: Channels
) -> Tensor:
    """`table` and the result are fp32, and hold only this rank's channels."""
    tokens = new.tokens_per_tile if name in (LOCAL_TABLE, TILED_TABLE) else 1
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
        table[cell] = table[_nearest(cell, known)] * _STAND_IN_WEIGHT
        weights[cell] = _STAND_IN_WEIGHT
    grid = (max_tiles, max_tiles)
    resized = _resize_tiles(table, grid, tokens, channels)
    resized /= _resize_tiles(weights, grid, tokens, Channels(1, None))
    for cell in unused_cells(max_tiles):
        resized[cell] = 0
    return resized


def _nearest(cell: Cell, cells: Sequence[Cell]) -> Cell:
    return min(cells, key=lambda other: dist(cell, other))


def _resize_rows(table: Tensor, max_tiles: int, tokens: int, channels: Channels) -> Tensor:
    """Each aspect ratio's tiles are a canvas of their own, and so is each padding slot."""
    old_tiles = table.shape[1]
    old_ratios, ratios = aspect_ratios(old_tiles), aspect_ratios(max_tiles)
    resized = table.new_empty(len(ratios) + 1, max_tiles, tokens, table.shape[-1])
    for row, ratio in zip(resized, [None, *ratios], strict=True):
        used, padding = 0, table[0]  # id 0 is all padding
        if ratio is not None:
            model = _most_alike(ratio, old_ratios)
            old_row = table[old_ratios.index(model) + 1]
            tiles = old_row[: model[0] * model[1]].unflatten(0, model)
            used = ratio[0] * ratio[1]
            row[:used] = _resize_tiles(tiles, ratio, tokens, channels).flatten(0, 1)
            padding = old_row if model == ratio else padding
        for slot in range(used, max_tiles):
            tile = padding[slot] if slot < old_tiles else table[0, -1]
            row[slot] = _resize_tiles(tile[None, None], (1, 1), tokens, channels)[0, 0]
    return resized


def _most_alike(ratio: tuple[int, int], ratios: Sequence[tuple[int, int]]) -> tuple[int, int]:
    """The ratio itself, or else the one that needs the least stretching."""
    return min(ratios, key=lambda old: log(ratio[0] / old[0]) ** 2 + log(ratio[1] / old[1]) ** 2)
