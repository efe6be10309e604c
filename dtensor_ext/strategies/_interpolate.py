"""F.interpolate and its backward. Batch and channels may stay sharded, but spatial dims may not."""

from collections.abc import Sequence

import torch

from dtensor_ext._layout import LINEAR, length, replicating, sharded_dims
from dtensor_ext._results import memory_format
from dtensor_ext._rounding import ODD_CHANNELS, has_two_kernels, is_small, lanes_of
from dtensor_ext.strategies._choice import Choice, Operand, same_placements

_CHANNELS = 1


def interpolate(kind: str, image: Operand, output_size: Sequence[int], *_: object) -> Choice:
    replicated = _replicated_dims(image)
    if _rounds_differently(kind, image, output_size):
        replicated.add(_CHANNELS)
    if kind.startswith("nearest"):  # copies values, which commutes with every reduction
        return same_placements(replicating(image.placements, replicated))
    partials = LINEAR if image.meta.dtype.is_floating_point else ()
    return same_placements(replicating(image.placements, replicated, partials))


def interpolate_backward(grad: Operand, *_: object) -> Choice:
    return same_placements(replicating(grad.placements, _replicated_dims(grad), LINEAR))


def _replicated_dims(image: Operand) -> set[int]:
    """The spatial dims, and the channels if a rank has none, since the kernels refuse that."""
    replicated = set(range(2, len(image.shape)))
    if _CHANNELS in sharded_dims(image.placements) and () in image.shard_indices(_CHANNELS):
        replicated.add(_CHANNELS)
    return replicated


def _rounds_differently(kind: str, image: Operand, output_size: Sequence[int]) -> bool:
    """Whether the channels must be gathered to get a result that is bit-identical to unsharded."""
    if (
        _CHANNELS not in sharded_dims(image.placements)
        or not has_two_kernels(kind, len(image.shape), image.mesh.device_type)
        # A gather returns a contiguous image, which rounds differently from channels-last anyway.
        or memory_format(image.meta) != torch.contiguous_format
    ):
        return False
    channels, shard_indices = image.shape[_CHANNELS], image.shard_indices(_CHANNELS)
    if not is_small(output_size):
        return len(shard_indices) > 1 and ODD_CHANNELS in (channels, *map(length, shard_indices))
    starts = (run.start for runs in shard_indices for run in runs)
    return channels > ODD_CHANNELS and any(s % lanes_of(image.meta.dtype) for s in starts)
