"""Resizes position tables: a grid of tiles, and the single grid of a plain ViT.

The table is [tile rows, tile columns, tokens, dim]. A tile's tokens are its prefix tokens, then a
grid in row-major order. The tiles' grids are resized as one canvas, and so is each prefix token.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import DTensor

from dtensor_ext._exchange import own_slice
from dtensor_ext._install import installed
from dtensor_ext._layout import Layout, length, within
from dtensor_ext._redistribute import redistribute
from dtensor_ext._results import contiguous_meta
from dtensor_ext._rounding import lanes_of
from dtensor_ext._torch_internals import local_of, wrap

Size = tuple[int, int]


@dataclass(frozen=True)
class TileResize:
    """Resizes to `tiles` tiles, each from `grid` to `new_grid`. (0, 0) means only prefix tokens."""

    tiles: Size
    prefix_tokens: int
    grid: Size
    new_grid: Size
    mode: str = "bilinear"
    align_corners: bool | None = None
    antialias: bool = False

    @torch.no_grad()
    def __call__(self, table: Tensor) -> Tensor:
        """A DTensor must be Shard(-1) or Replicate. Bit-identical to the unsharded result."""
        if not isinstance(table, DTensor):
            return self._resized(table)
        with installed(windows=False):
            return _with_padded_channels(self._resized, table)

    def _resized(self, table: Tensor) -> Tensor:
        *prefix, cells = table.split([1] * self.prefix_tokens + [prod(self.grid)], dim=2)
        parts = [self._as_canvas(token, (1, 1), (1, 1)) for token in prefix]
        if prod(self.grid):
            parts.append(self._as_canvas(cells, self.grid, self.new_grid))
        return torch.cat(parts, dim=2) if len(parts) > 1 else parts[0]

    def _as_canvas(self, tiles: Tensor, grid: Size, new_grid: Size) -> Tensor:
        """Stitch the tiles into one image, resize it, and split it into tiles again."""
        rows, columns, _, dim = tiles.shape
        if ((rows, columns), grid) == (self.tiles, new_grid):
            return tiles
        dtype, (new_rows, new_columns) = tiles.dtype, self.tiles
        canvas = tiles.reshape(rows, columns, *grid, dim).transpose(1, 2).contiguous()
        canvas = canvas.view(1, rows * grid[0], columns * grid[1], dim)
        canvas = F.interpolate(
            canvas.to(torch.promote_types(dtype, torch.float32)).permute(0, 3, 1, 2),
            (new_rows * new_grid[0], new_columns * new_grid[1]),
            mode=self.mode,
            align_corners=self.align_corners,
            antialias=self.antialias,
        )  # [1, dim, height, width], Shard(1)
        canvas = canvas.to(dtype).permute(0, 2, 3, 1)
        canvas = canvas.reshape(new_rows, new_grid[0], new_columns, new_grid[1], dim)
        return canvas.transpose(1, 2).reshape(*self.tiles, prod(new_grid), dim)


def _with_padded_channels(resize: Callable[[Tensor], Tensor], table: DTensor) -> DTensor:
    """Call `resize` with each rank's channels padded to keep their position in a SIMD vector.

    A padded shard has full vectors and then the table's leftover channels, so each channel rounds
    as it does unsharded (see _rounding.py). No shard is empty, so the strategies never replicate.
    """
    mesh, placements, width = table.device_mesh, table.placements, table.size(-1)
    lanes = lanes_of(torch.float32)
    ranks = prod(mesh.size(m) for m, placement in enumerate(placements) if placement.is_shard())
    in_vectors = width - width % lanes
    vectors = min(-(-width // (ranks * lanes)) * lanes, in_vectors)
    padded = vectors + width - in_vectors

    own = own_slice(mesh, Layout.of(table).slices)[-1]
    slots = list(range(length(within(own, 0, in_vectors))))
    slots += [vectors + index for run in within(own, in_vectors, width) for index in run]

    def distributed(local: Tensor, width: int) -> DTensor:
        meta = contiguous_meta((*local.shape[:-1], width), local.dtype)
        return wrap(local.contiguous(), mesh, placements, meta)

    local = local_of(table)
    if len(slots) < padded:
        local = local.new_zeros(*local.shape[:-1], padded)
        local[..., slots] = local_of(table)
    local = local_of(cast(DTensor, resize(distributed(local, padded * ranks))))
    return distributed(local[..., slots] if len(slots) < padded else local, width)


def resize_position_table(
    table: Tensor,
    new_grid: tuple[int, int],
    *,
    prefix_tokens: int = 1,
    grid: tuple[int, int] | None = None,
    mode: str = "bilinear",
    align_corners: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """Resize a table of shape [tokens, dim] or [1, tokens, dim] to `new_grid` rows and columns.

    `grid` is the current grid, square by default. The last three options are `F.interpolate`'s,
    which runs in float32 or wider. A DTensor keeps its placements, and the result is bit-identical
    to that of a single process. If the grid does not change, returns `table` itself.
    """
    rows, columns = checked_grid(table, prefix_tokens, grid)
    if len(new_grid) != 2 or min(new_grid) < 1:
        raise ValueError(f"new_grid must be two positive sizes, got {new_grid}.")
    if tuple(new_grid) == (rows, columns):
        return table

    def resized() -> Tensor:
        batch, dim = table.shape[:-2], table.size(-1)
        prefix, cells = table.split([prefix_tokens, rows * columns], dim=-2)
        cells = cells.contiguous().to(torch.promote_types(table.dtype, torch.float32))
        cells = cells.view(1, rows, columns, dim).permute(0, 3, 1, 2)  # [1, dim, rows, columns]
        cells = F.interpolate(
            cells, tuple(new_grid), mode=mode, align_corners=align_corners, antialias=antialias
        )
        cells = cells.to(table.dtype).permute(0, 2, 3, 1).reshape(*batch, -1, dim)
        return torch.cat([prefix, cells], dim=-2)

    if not isinstance(table, DTensor):
        return resized()
    with installed(windows=True):
        return redistribute(cast(DTensor, resized()), table.placements)


def checked_grid(
    table: Tensor, prefix_tokens: int, grid: tuple[int, int] | None
) -> tuple[int, int]:
    if table.ndim < 2 or table.shape[:-2] not in ((), (1,)) or not table.is_floating_point():
        raise ValueError(
            "A position table holds floats in shape [tokens, dim] or [1, tokens, dim], "
            f"got {table.dtype} in {list(table.shape)}."
        )
    cells = table.size(-2) - prefix_tokens
    if prefix_tokens < 0 or cells < 1:
        raise ValueError(f"prefix_tokens must be in [0, {table.size(-2)}), got {prefix_tokens}.")
    rows, columns = grid or (math.isqrt(cells),) * 2
    if rows < 1 or rows * columns != cells:
        raise ValueError(
            f"After {prefix_tokens} prefix tokens the table has {cells} more, which is not a "
            f"{rows} x {columns} grid. Check prefix_tokens, or pass grid=(rows, columns)."
        )
    return rows, columns
