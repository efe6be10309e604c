"""When the CPU's interpolation rounds a channel differently depending on the other channels.

Bilinear and trilinear have two CPU kernels. The first is vectorized over channels, and rounds the
channels after the last full SIMD vector differently. torch picks it for small images, channels-last
images with 4 or more channels, and 3-channel images on one thread. The second rounds all alike.
"""

from collections.abc import Sequence

import torch

_VECTOR_BYTES = 64  # AVX-512, the widest
ODD_CHANNELS = 3  # torch may pick another kernel for exactly 3 channels, and for fewer


def has_two_kernels(kind: str, ndim: int, device_type: str) -> bool:
    return kind == "linear" and ndim > 3 and device_type == "cpu"


def is_small(output_size: Sequence[int]) -> bool:
    return sum(output_size) <= 128


def lanes_of(dtype: torch.dtype) -> int:
    return _VECTOR_BYTES // dtype.itemsize
