"""Resizes position tables, with their channels sharded across the ranks.

Interpolation never mixes channels, so DTensor's sharding strategies keep a table on Shard(-1)
while it is resized, without communication.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from math import isqrt
from typing import cast

import torch
from torch import Tensor
from torch.distributed.tensor import DeviceMesh, DTensor, Placement, Shard

import dtensor_ext
from checkpoint.spec import ResizeRule
from dtensor_ext._install import installed
from dtensor_ext._position_table import TileResize
from tiletune.distributed.shards import as_shard, shard_slices


@dataclass(frozen=True)
class Channels:
    """This rank's slice of the tables' last dim: Shard(-1) on every dim of the mesh."""

    width: int
    mesh: DeviceMesh | None

    @property
    def span(self) -> slice:
        if self.mesh is None:
            return slice(0, self.width)
        return shard_slices((self.width,), self.mesh, [Shard(0)] * self.mesh.ndim)[0]

    def strategies(self) -> AbstractContextManager[None]:
        return nullcontext() if self.mesh is None else installed(windows=False)

    def resize_tiles(
        self, table: Tensor, tiles: tuple[int, int], prefix_tokens: int, tokens: int
    ) -> Tensor:
        """[rows, columns, old tokens, own channels] -> [*tiles, tokens, own channels]

        A tile is its prefix tokens and then a square grid.
        """
        old, new = (isqrt(count - prefix_tokens) for count in (table.size(2), tokens))
        resize = TileResize(tiles, prefix_tokens, (old, old), (new, new), align_corners=True)
        if self.mesh is None:
            return resize(table)
        return cast(DTensor, resize(self._distributed(table, self._cpu_mesh))).to_local()

    def interpolate(self, canvas: Tensor, size: tuple[int, int]) -> Tensor:
        """[rows, columns, own channels] -> [*size, own channels]"""
        return self.resize_tiles(canvas[:, :, None], size, 0, 1)[:, :, 0]

    def redistribute(self, table: Tensor, placements: Sequence[Placement]) -> Tensor:
        """From this rank's channels to its shard under `placements`."""
        assert self.mesh is not None
        return dtensor_ext.redistribute(self._distributed(table, self.mesh), placements).to_local()

    @cached_property
    def _cpu_mesh(self) -> DeviceMesh:
        """Resize on the CPU: a GPU rounds differently, and results must match across devices."""
        mesh = self.mesh
        assert mesh is not None
        if mesh.device_type == "cpu":
            return mesh
        names = tuple(map(str, range(mesh.ndim)))
        return DeviceMesh.from_group(mesh.get_all_groups(), "cpu", mesh.mesh, mesh_dim_names=names)

    def _distributed(self, local: Tensor, mesh: DeviceMesh) -> DTensor:
        shape, placements = (*local.shape[:-1], self.width), [Shard(local.ndim - 1)] * mesh.ndim
        return as_shard(local.contiguous(), shape, mesh, placements)


def resize_grid(table: Tensor, side: int, rule: ResizeRule, channels: Channels) -> Tensor:
    """A square grid of positions, row by row: [old side ** 2, own channels] -> [side ** 2, ...]"""
    if (selected := select_positions(table, side, rule)) is not None:
        return selected
    grid = torch.unflatten(table, 0, (isqrt(len(table)),) * 2)
    return channels.interpolate(grid, (side, side)).flatten(0, 1)


def select_positions(table: Tensor, side: int, rule: ResizeRule) -> Tensor | None:
    """[..., old side ** 2, channels] -> [..., side ** 2, channels]. None if the rule interpolates.

    Neighbouring patches keep the neighbouring positions that the encoder was trained on.
    """
    old = isqrt(table.size(-2))
    if rule == "bilinear" or (rule == "crop" and side > old):
        return None
    along = torch.arange(side, device=table.device) % old
    return table.index_select(-2, (along[:, None] * old + along).flatten())
