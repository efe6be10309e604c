"""What a rule is told, and what it answers. A rule needs no tensor and no process group."""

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

    def shares(self, dim: int) -> set[Runs]:
        """The indices of `dim` that the ranks hold. Makes a symbolic size of it constant."""
        shape = tuple(int(size) if d == dim else 1 for d, size in enumerate(self.shape))
        return {box[dim] for box in Layout(shape, self.mesh.shape, self.placements).boxes}


class Choice(NamedTuple):
    """With its inputs placed so, each rank can run the op on its own shards."""

    inputs: tuple[Placements, ...]
    output: Placements


Rule = Callable[..., Choice]  # takes the op's own arguments, with an Operand for each DTensor


def alike(placements: Placements, inputs: int = 1) -> Choice:
    return Choice((placements,) * inputs, placements)
