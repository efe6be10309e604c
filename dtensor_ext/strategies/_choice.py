"""The arguments and the result of a sharding rule. Rules need no tensor and no process group."""

from collections.abc import Callable
from typing import NamedTuple

from torch.distributed.device_mesh import DeviceMesh

from dtensor_ext._layout import Layout, Runs
from dtensor_ext._torch_internals import Meta, Placements


class Operand(NamedTuple):
    """A DTensor argument, without its data."""

    mesh: DeviceMesh
    placements: Placements
    meta: Meta

    @property
    def shape(self) -> tuple[int, ...]:
        return self.meta.shape

    def shard_indices(self, dim: int) -> set[Runs]:
        """The distinct index sets of `dim` that the ranks hold. Specializes a symbolic size."""
        shape = tuple(int(size) if d == dim else 1 for d, size in enumerate(self.shape))
        return {indices[dim] for indices in Layout(shape, self.mesh.shape, self.placements).slices}


class Choice(NamedTuple):
    """Input placements under which each rank can run the op locally, and the output placements."""

    inputs: tuple[Placements, ...]
    output: Placements


Rule = Callable[..., Choice]  # takes the op's own arguments, with an Operand for each DTensor


def same_placements(placements: Placements, inputs: int = 1) -> Choice:
    return Choice((placements,) * inputs, placements)
