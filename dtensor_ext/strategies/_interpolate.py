"""F.interpolate and its backward. Batch and channels may stay sharded, and the image may not."""

from collections.abc import Sequence

import torch

from dtensor_ext._layout import LINEAR, length, replicating, sharded_dims
from dtensor_ext._results import memory_format
from dtensor_ext._rounding import ODD_CHANNELS, has_two_kernels, is_small, lanes_of
from dtensor_ext.strategies._choice import Choice, Operand, alike

_CHANNELS = 1


def interpolate(kind: str, image: Operand, output_size: Sequence[int], *_: object) -> Choice:
    whole = _needed_whole(image)
    if _would_round_otherwise(kind, image, output_size):
        whole.add(_CHANNELS)
    if kind.startswith("nearest"):  # copies values, which commutes with every reduction
        return alike(replicating(image.placements, whole))
    partials = LINEAR if image.meta.dtype.is_floating_point else ()
    return alike(replicating(image.placements, whole, partials))


def interpolate_backward(grad: Operand, *_: object) -> Choice:
    return alike(replicating(grad.placements, _needed_whole(grad), LINEAR))


def _needed_whole(image: Operand) -> set[int]:
    """The kernels take an empty batch, but refuse an image with no channels."""
    whole = set(range(2, len(image.shape)))
    if _CHANNELS in sharded_dims(image.placements) and () in image.shares(_CHANNELS):
        whole.add(_CHANNELS)
    return whole


def _would_round_otherwise(kind: str, image: Operand, output_size: Sequence[int]) -> bool:
    """Whether only a gather of the channels gives the bits of one process."""
    if (
        _CHANNELS not in sharded_dims(image.placements)
        or not has_two_kernels(kind, len(image.shape), image.mesh.device_type)
        # A gather returns a contiguous image, so it would not give those bits either.
        or memory_format(image.meta) != torch.contiguous_format
    ):
        return False
    channels, shares = image.shape[_CHANNELS], image.shares(_CHANNELS)
    if not is_small(output_size):
        return len(shares) > 1 and ODD_CHANNELS in (channels, *map(length, shares))
    starts = (run.start for share in shares for run in share)
    return channels > ODD_CHANNELS and any(s % lanes_of(image.meta.dtype) for s in starts)
