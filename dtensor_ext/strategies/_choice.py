"""What a rule is told, and what it answers. A rule needs no tensor and no process group."""

from collections.abc import Callable, Collection
from typing import NamedTuple

from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Partial, Replicate

from dtensor_ext._layout import Layout, Runs
from dtensor_ext._torch_internals import (
    Meta,
    Placements,
    is_special_partial,
    shard,
    sharded_dim,
    split_factor,
)

LINEAR = ("sum", "avg")  # the reductions that commute with a weighted sum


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


def replicating(
    placements: Placements, dims: Collection[int] = (), partials: Collection[str] | None = None
) -> Placements:
    """Replicate the shards of `dims`, and any reduction but `partials`, by default all plain ones.

    A pending norm or embedding lookup never stays: it would not survive its elements moving.
    """

    def stays(placement: object) -> bool:
        if isinstance(placement, Partial):
            is_allowed = partials is None or placement.reduce_op in partials
            return is_allowed and not is_special_partial(placement)
        return getattr(placement, "dim", None) not in dims

    return tuple(placement if stays(placement) else Replicate() for placement in placements)


def renumbered(placements: Placements, new_dim: Callable[[int], int]) -> Placements:
    return tuple(
        p if (dim := sharded_dim(p)) is None else shard(new_dim(dim), split_factor(p))
        for p in placements
    )


def alike(placements: Placements, inputs: int = 1) -> Choice:
    return Choice((placements,) * inputs, placements)
