"""Resizing a ViT-style position table: prefix tokens, then a grid in row-major order."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import DTensor, Shard

from dtensor_ext._layout import contiguous_strides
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
    """Resize [tokens, dim] or [1, tokens, dim]. The other options are `F.interpolate`'s."""
    if isinstance(table, DTensor):
        mesh = table.device_mesh
        local = resize_position_table(
            redistribute(table, [Shard(-1)] * mesh.ndim).to_local(),
            new_grid,
            prefix_tokens=prefix_tokens,
            grid=grid,
            mode=mode,
            align_corners=align_corners,
            antialias=antialias,
        )
        shape = torch.Size((*local.shape[:-1], table.size(-1)))
        resized = DTensor.from_local(
            local,
            mesh,
            [Shard(table.ndim - 1)] * mesh.ndim,
            shape=shape,
            stride=contiguous_strides(shape),
        )
        return redistribute(resized, table.placements)
    tokens, dim = table.shape[-2:]
    grid = grid or (math.isqrt(tokens - prefix_tokens),) * 2
    if dim == 0:
        return table.new_empty(*table.shape[:-2], prefix_tokens + math.prod(new_grid), 0)
    prefix, cells = table.split([prefix_tokens, tokens - prefix_tokens], dim=-2)
    planes = cells.reshape(-1, dim).t().reshape(dim, 1, *grid).contiguous().float()
    planes = F.interpolate(
        planes, new_grid, mode=mode, align_corners=align_corners, antialias=antialias
    )
    cells = planes.reshape(dim, -1).t().reshape(*table.shape[:-2], -1, dim).to(table.dtype)
    return torch.cat([prefix, cells], dim=-2)
