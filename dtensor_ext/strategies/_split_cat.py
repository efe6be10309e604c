"""Ops that change one dim's length: split, slice, cat and pad. Other dims may stay sharded."""

from collections.abc import Sequence
from math import prod

from torch.distributed.tensor import Replicate

from dtensor_ext._layout import replicating, sharded_dims
from dtensor_ext._torch_internals import is_known
from dtensor_ext.strategies._choice import Choice, Operand, same_placements


def split(tensor: Operand, sizes: int | Sequence[int], dim: int = 0) -> Choice:
    return same_placements(replicating(tensor.placements, [dim % len(tensor.shape)]))


def slice_(
    tensor: Operand, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Choice:
    dim %= len(tensor.shape)
    takes_all = (
        (start is None or is_known(start == 0))
        and (end is None or is_known(end >= tensor.shape[dim]))
        and is_known(step == 1)
    )
    return same_placements(replicating(tensor.placements, [] if takes_all else [dim]))


def slice_backward(grad: Operand, shape: Sequence[int], dim: int, *_: int) -> Choice:
    return same_placements(replicating(grad.placements, [dim % len(shape)]))


def cat(parts: Sequence[Operand], dim: int = 0) -> Choice:
    """Use the placements of the most sharded, then largest, input. A Partial must be on all."""
    if any(part.mesh != parts[0].mesh for part in parts):
        raise ValueError("cat cannot combine tensors on different meshes.")
    # torch.cat skips a tensor of shape (0,) among tensors of any other rank.
    ndim = max(len(part.shape) for part in parts)
    counted = [part for part in parts if len(part.shape) == ndim]
    options = [replicating(part.placements, [dim % ndim]) for part in counted]
    followed = options[0]
    if any(option != followed for option in options):
        sizes = [int(prod(part.shape)) for part in counted]
        followed = max(
            zip(options, sizes, strict=True), key=lambda o: (len(sharded_dims(o[0])), o[1])
        )[0]
    placements = tuple(
        Replicate() if p.is_partial() and any(option[m] != p for option in options) else p
        for m, p in enumerate(followed)
    )
    inputs = (placements if len(part.shape) == ndim else part.placements for part in parts)
    return Choice(tuple(inputs), placements)


def constant_pad(tensor: Operand, pad: Sequence[int], value: float = 0) -> Choice:
    last = len(tensor.shape) - 1
    replicated = {last - i // 2 for i, amount in enumerate(pad) if not is_known(amount == 0)}
    # Every rank writes `value`, so keep only the reduce ops that give `value` back.
    partials = ["avg", "max", "min"] + (["sum"] if value == 0 or not replicated else [])
    return same_placements(replicating(tensor.placements, replicated, partials))
