"""view (and so reshape, flatten and unflatten), expand, permute and transpose."""

from collections.abc import Sequence
from itertools import combinations
from math import prod

from dtensor_ext._layout import is_interleaved, renumbered, replicating, sharded_dims
from dtensor_ext._torch_internals import Placements, is_known, split_factor
from dtensor_ext._view_plan import local_view
from dtensor_ext.strategies._choice import Choice, Operand


def view(tensor: Operand, size: Sequence[int]) -> Choice:
    """Replicate the fewest dims that let every rank view its own shard."""
    shape = tensor.shape
    if inferred := [dim for dim, n in enumerate(size) if is_known(n == -1)]:
        rest = prod(n for dim, n in enumerate(size) if dim not in inferred)
        size = [prod(shape) // rest if dim in inferred else n for dim, n in enumerate(size)]
    sharded = sorted(sharded_dims(tensor.placements), reverse=True)
    candidates = (
        replicating(tensor.placements, dims)
        for count in range(len(sharded) + 1)
        for dims in combinations(sharded, count)
    )
    # The propagator computes the new local shape, so the global shape stands in for the old one.
    return next(
        Choice((placements,), found.placements)
        for placements in candidates
        if (found := local_view(shape, shape, size, placements, tensor.mesh.shape))
        and not _would_be_misread(found.placements, tensor)
    )


def _would_be_misread(placements: Placements, source: Operand) -> bool:
    """If the source's strided shards are a shard order, the propagator assumes the result's are."""
    mesh_shape = source.mesh.shape
    return (
        len(mesh_shape) > 1
        and is_interleaved(placements, mesh_shape)
        and any(split_factor(placement) > 1 for placement in source.placements)
        and not is_interleaved(source.placements, mesh_shape)
    )


def expand(tensor: Operand, size: Sequence[int], *, implicit: bool = False) -> Choice:
    """A sharded dim that grows from size 1 is replicated, because only one rank has its data."""
    added = len(size) - len(tensor.shape)
    growing = [
        dim
        for dim, (old, new) in enumerate(zip(tensor.shape, size[added:], strict=True))
        if not (is_known(new == -1) or is_known(new == old))
    ]
    placements = replicating(tensor.placements, growing)
    return Choice((placements,), renumbered(placements, lambda dim: dim + added))


def permute(tensor: Operand, dims: Sequence[int]) -> Choice:
    order = [dim % len(dims) for dim in dims]
    return Choice((tensor.placements,), renumbered(tensor.placements, order.index))


def transpose(tensor: Operand, first: int = 0, second: int = -1) -> Choice:
    """The default arguments give `Tensor.t`."""
    order = list(range(len(tensor.shape)))
    if order:
        order[first], order[second] = order[second], order[first]
    return permute(tensor, order)
