"""view, and through it reshape, flatten and unflatten. Also expand, and the transposes."""

from collections.abc import Sequence
from itertools import combinations
from math import prod

from dtensor_ext._layout import is_interleaved, renumbered, replicating, sharded_dims
from dtensor_ext._torch_internals import Placements, is_known, split_factor
from dtensor_ext._view_plan import local_view
from dtensor_ext.strategies._choice import Choice, Operand


def view(tensor: Operand, size: Sequence[int]) -> Choice:
    """Replicate as few dims as it takes for every rank's shard to be a shard of the view."""
    shape = tensor.shape
    if inferred := [dim for dim, n in enumerate(size) if is_known(n == -1)]:
        rest = prod(n for dim, n in enumerate(size) if dim not in inferred)
        size = [prod(shape) // rest if dim in inferred else n for dim, n in enumerate(size)]
    cut = sorted(sharded_dims(tensor.placements), reverse=True)
    candidates = (
        replicating(tensor.placements, dims)
        for count in range(len(cut) + 1)
        for dims in combinations(cut, count)
    )
    # The propagator works out the new shard's shape, so the old one's is of no concern here.
    return next(
        Choice((placements,), found.placements)
        for placements in candidates
        if (found := local_view(shape, shape, size, placements, tensor.mesh.shape))
        and not _would_be_misread(found.placements, tensor)
    )


def _would_be_misread(placements: Placements, source: Operand) -> bool:
    """The propagator takes a result's strided shards for an order, if it so takes the source's."""
    mesh_shape = source.mesh.shape
    return (
        len(mesh_shape) > 1
        and is_interleaved(placements, mesh_shape)
        and any(split_factor(placement) > 1 for placement in source.placements)
        and not is_interleaved(source.placements, mesh_shape)
    )


def expand(tensor: Operand, size: Sequence[int], *, implicit: bool = False) -> Choice:
    """One rank holds the only row of a dim that grows, and all need it."""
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
    """With the defaults, `t`."""
    order = list(range(len(tensor.shape)))
    if order:
        order[first], order[second] = order[second], order[first]
    return permute(tensor, order)
