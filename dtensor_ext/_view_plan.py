"""The placements under which a view moves nothing. Pure arithmetic on shapes."""

from collections.abc import Sequence
from itertools import accumulate
from math import prod
from operator import mul
from typing import NamedTuple

from torch.distributed.tensor import Placement, Replicate

from dtensor_ext._layout import cuts, is_interleaved, sharded_dims
from dtensor_ext._torch_internals import (
    HAS_INTERLEAVED_SHARDS,
    is_known,
    shard,
    sharded_dim,
    split_factor,
)


class LocalView(NamedTuple):
    placements: tuple[Placement, ...]
    shape: tuple[int, ...]  # of the new shard


def local_view(
    shape: Sequence[int],
    local_shape: Sequence[int],
    new_shape: Sequence[int],
    placements: Sequence[Placement],
    mesh_shape: Sequence[int],
) -> LocalView | None:
    """The view in which every rank keeps its shard, if a closed form finds one.

    A dim that the view leaves whole keeps its placements, even or not. Otherwise an even shard
    is a digit of the flat index, which must fall within one new dim. Sizes may be symbolic.
    """
    new_placements, new_local_shape = list(placements), list(new_shape)
    before, new_before = elements_before(shape), elements_before(new_shape)
    order = cuts(placements, mesh_shape)
    whole: set[int] = set()
    digits: dict[int, int] = {}  # mesh dim -> how many blocks of the flat tensor it cuts
    for dim in sorted(sharded_dims(placements)):
        its_cuts = [(m, factor) for d, m, factor in order if d == dim]
        for new_dim, size in enumerate(new_shape):
            is_same = is_known(new_before[new_dim] == before[dim]) and is_known(size == shape[dim])
            if is_same and new_dim not in whole:
                whole.add(new_dim)
                new_local_shape[new_dim] = local_shape[dim]
                for m, _ in its_cuts:
                    new_placements[m] = shard(new_dim, split_factor(placements[m]))
                break
        else:
            blocks = _blocks_cut(shape[dim], its_cuts, mesh_shape)
            if blocks is None or before[-1] == 0:
                return None
            digits |= {m: before[dim] * count for m, count in blocks.items()}

    for m, blocks_cut in sorted(digits.items()):
        ranks = mesh_shape[m]
        for new_dim, size in enumerate(new_shape):
            start, stop = new_before[new_dim], new_before[new_dim + 1]
            if size != 1 and blocks_cut % start == 0 and stop % (blocks_cut * ranks) == 0:
                if blocks_cut == stop:  # one rank, at the boundary: the next dim is its own
                    continue
                outer_ranks = prod(
                    mesh_shape[k]
                    for k in digits
                    if k < m
                    and sharded_dim(new_placements[k]) == new_dim
                    and digits[k] < blocks_cut
                )
                factor = 1 if ranks == 1 else blocks_cut // start // outer_ranks
                new_placements[m] = shard(new_dim, factor)
                new_local_shape[new_dim] //= ranks
                break
        else:
            if ranks > 1:
                return None
            new_placements[m] = Replicate()
    if digits and is_interleaved(new_placements, mesh_shape) and not HAS_INTERLEAVED_SHARDS:
        return None
    return LocalView(tuple(new_placements), tuple(new_local_shape))


def elements_before(shape: Sequence[int]) -> list[int]:
    return list(accumulate(shape, mul, initial=1))


def _blocks_cut(
    size: int, its_cuts: list[tuple[int, int]], mesh_shape: Sequence[int]
) -> dict[int, int] | None:
    """For each mesh dim, into how many equal blocks the dim falls, of which it chunks each."""
    blocks: dict[int, int] = {}
    for m, count in its_cuts:
        for earlier in sorted(blocks, key=blocks.__getitem__):
            if count % blocks[earlier] == 0:
                count *= mesh_shape[earlier]
            elif blocks[earlier] % (count * mesh_shape[m]):
                return None
        if size % (count * mesh_shape[m]):
            return None
        blocks[m] = count
    return blocks
