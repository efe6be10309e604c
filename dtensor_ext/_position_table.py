"""Resizing a ViT-style position table: prefix tokens, then a grid in row-major order."""

import math
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import DTensor

from dtensor_ext._install import installed
from dtensor_ext._redistribute import redistribute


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
