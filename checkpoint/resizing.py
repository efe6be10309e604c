"""A position table's channels, shared between ranks.

Interpolation never mixes channels, so each rank resizes its own with no traffic.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import isqrt

import torch
from torch import Tensor
from torch.distributed.tensor import DeviceMesh, DTensor, Placement, Shard

import dtensor_ext
from checkpoint.ranks.boxes import box_on_mesh
from checkpoint.spec import ResizeRule
from checkpoint.storage.regions import row_major_strides


@dataclass(frozen=True)
class Channels:
    """This rank's share of the tables' last dim: Shard(-1) on every dim of the mesh."""

    width: int
    mesh: DeviceMesh | None

    @property
    def span(self) -> slice:
        if self.mesh is None:
            return slice(0, self.width)
        return box_on_mesh((self.width,), self.mesh, [Shard(0)] * self.mesh.ndim)[0]

    def interpolate(self, canvas: Tensor, size: tuple[int, int]) -> Tensor:
        """[rows, columns, own channels] -> [*size, own channels]"""
        rows, columns, channels = canvas.shape
        table = canvas.reshape(rows * columns, channels)
        if self.mesh is not None:
            table = self._distributed(table, self._cpu_mesh)
        table = dtensor_ext.resize_position_table(
            table, size, prefix_tokens=0, grid=(rows, columns), align_corners=True
        )
        return (table.to_local() if isinstance(table, DTensor) else table).reshape(*size, channels)

    def redistribute(self, table: Tensor, placements: Sequence[Placement]) -> Tensor:
        """From this rank's channels to its shard under `placements`."""
        assert self.mesh is not None
        return dtensor_ext.redistribute(self._distributed(table, self.mesh), placements).to_local()

    @cached_property
    def _cpu_mesh(self) -> DeviceMesh:
        """A GPU rounds otherwise, and the result must not depend on where it was computed."""
        mesh = self.mesh
        assert mesh is not None
        if mesh.device_type == "cpu":
            return mesh
        names = tuple(map(str, range(mesh.ndim)))
        return DeviceMesh.from_group(mesh.get_all_groups(), "cpu", mesh.mesh, mesh_dim_names=names)

    def _distributed(self, local: Tensor, mesh: DeviceMesh) -> DTensor:
        shape = (*local.shape[:-1], self.width)
        return DTensor.from_local(
            local.contiguous(),
            mesh,
            [Shard(local.ndim - 1)] * mesh.ndim,
            shape=torch.Size(shape),
            stride=row_major_strides(shape),
        )


def resize_grid(table: Tensor, side: int, rule: ResizeRule, own: Channels) -> Tensor:
    """A square grid of positions, row by row: [old side ** 2, own channels] -> [side ** 2, ...]"""
    grid = torch.unflatten(table, 0, (isqrt(len(table)),) * 2)
    if rule == "crop" and side <= len(grid):
        # Neighbouring patches keep the neighbouring positions that the encoder was trained on.
        return grid[:side, :side].flatten(0, 1)
    return own.interpolate(grid, (side, side)).flatten(0, 1)
