"""fp32 weights to 16 bits, by stochastic rounding.

A fine-tune moves most weights by less than half a bf16 step, so rounding to nearest would undo the
update. Stochastic rounding preserves it on average.
"""

import zlib
from functools import reduce

import numpy as np
import torch
from torch import Tensor

from tiletune.distributed.shards import Slices

_DROPPED_BITS = {torch.bfloat16: 16, torch.float16: 13}
_VALUES_AT_ONCE = 2**20
_MULTIPLIER = -0x61C88647  # Knuth's multiplicative hash, as an int32


def stochastic_round(values: Tensor, dtype: torch.dtype, name: str, slices: Slices) -> Tensor:
    """Round the part of tensor `name` at `slices`. Seeded by global index, so all meshes agree."""
    if values.dtype != torch.float32 or dtype not in _DROPPED_BITS or not values.numel():
        return values.to(dtype)
    bits, result = _DROPPED_BITS[dtype], torch.empty_like(values, dtype=dtype)
    row_keys, *others = (key.to(values.device) for key in _keys(name, slices))
    column_keys = reduce(torch.bitwise_xor, others, row_keys.new_zeros(()))
    step = max(_VALUES_AT_ONCE // column_keys.numel(), 1)
    for start in range(0, len(values), step):
        rows = slice(start, start + step)
        draws = (row_keys[rows] ^ column_keys).mul_(_MULTIPLIER)
        draws.bitwise_right_shift_(32 - bits).bitwise_and_(2**bits - 1)
        # Add random low bits and truncate: the carry's probability is the dropped fraction.
        sums = draws.add_(values[rows].view(torch.int32)).bitwise_and_(-(2**bits))
        result[rows] = sums.view(torch.float32)
    return result


def _keys(name: str, slices: Slices) -> list[Tensor]:
    """For each dim, a random int32 per index, shaped to broadcast over the slice."""
    keys = []
    for dim, span in enumerate(slices):
        stream = np.random.RandomState([zlib.crc32(name.encode()), dim])  # the same in every numpy
        key = torch.from_numpy(stream.randint(-(2**31), 2**31, (span.stop,), np.int32)[span])
        keys.append(key.view(-1, *[1] * (len(slices) - dim - 1)))
    return keys
