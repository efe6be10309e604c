"""When a channel's bits depend on which others the CPU's interpolation kernel is given with it.

Bilinear and trilinear have two kernels. One runs vectors along the channels, and rounds those left
over differently. It takes small images, channels-last ones of 4 channels or more, and on one
thread those of exactly 3 channels. The other kernel treats all channels alike.
"""

from collections.abc import Sequence

import torch

_VECTOR_BYTES = 64  # AVX-512, the widest
ODD_CHANNELS = 3  # the choice of kernel changes at this count, and again below it


def has_two_kernels(kind: str, ndim: int, device_type: str) -> bool:
    return kind == "linear" and ndim > 3 and device_type == "cpu"


def is_small(output_size: Sequence[int]) -> bool:
    return sum(output_size) <= 128


def lanes_of(dtype: torch.dtype) -> int:
    return _VECTOR_BYTES // dtype.itemsize
