"""foreach mul and div, one pair at a time. The right operand is resharded to match the left."""

import torch
from torch.distributed.tensor import Replicate

from dtensor_ext._layout import LINEAR, renumbered, replicating
from dtensor_ext._torch_internals import Placements, is_known
from dtensor_ext.strategies._choice import Choice, Operand, same_placements


def scale(in_place: bool, left: Operand, right: object) -> Choice:
    """Partial sum and avg commute with scaling, so they are kept. Any other Partial is reduced."""
    placements = replicating(left.placements, partials=LINEAR)
    if in_place and placements != left.placements:
        raise RuntimeError(
            f"A tensor placed as {left.placements} cannot be scaled term by term, and a strategy "
            "cannot reduce it in place. Redistribute it first, or install() the windows."
        )
    if not isinstance(right, Operand):
        return same_placements(placements)
    if not right.shape:  # a scalar tensor may be on another mesh
        return Choice((placements, (Replicate(),) * right.mesh.ndim), placements)
    if right.mesh != left.mesh:
        raise ValueError(f"foreach cannot combine tensors on {left.mesh} and {right.mesh}.")

    shape = torch.broadcast_shapes(left.shape, right.shape)
    followed = left
    if not in_place and all(placement.is_replicate() for placement in placements):
        followed, placements = right, replicating(right.placements, partials=())
    added = len(shape) - len(followed.shape)
    output = renumbered(placements, lambda dim: dim + added)
    output = replicating(output, _broadcast_dims(followed, shape))
    factor = replicating(output, partials=())
    return Choice((_for_input(output, left, shape), _for_input(factor, right, shape)), output)


def _broadcast_dims(operand: Operand, shape: torch.Size) -> list[int]:
    """The result's dims along which `operand` is repeated."""
    added = len(shape) - len(operand.shape)
    return [
        dim
        for dim, size in enumerate(shape)
        if dim < added or not is_known(operand.shape[dim - added] == size)
    ]


def _for_input(output: Placements, operand: Operand, shape: torch.Size) -> Placements:
    """The placements that give each rank the part of `operand` that its output shard needs."""
    added = len(shape) - len(operand.shape)
    return renumbered(replicating(output, _broadcast_dims(operand, shape)), lambda d: d - added)
