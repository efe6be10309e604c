"""Finds the placements under which a view needs no communication. Pure arithmetic on shapes."""

from collections.abc import Sequence
from itertools import accumulate
from math import prod
from operator import mul
from typing import NamedTuple

from torch.distributed.tensor import Placement, Replicate

from dtensor_ext._layout import is_interleaved, shard_steps, sharded_dims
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
    """The view in which every rank keeps its shard, or None if none is found.

    A dim that is neither split nor merged keeps its placements, even if sharded unevenly. Any other
    shard must be even, and must fall within one new dim. Sizes may be symbolic.
    """
    new_placements, new_local_shape = list(placements), list(new_shape)
    before, new_before = elements_before(shape), elements_before(new_shape)
    order = shard_steps(placements, mesh_shape)
    unchanged: set[int] = set()
    blocks_of: dict[int, int] = {}  # mesh dim -> `_block_counts`, for the flattened tensor
    for dim in sorted(sharded_dims(placements)):
        steps = [(m, factor) for d, m, factor in order if d == dim]
        for new_dim, size in enumerate(new_shape):
            is_same = is_known(new_before[new_dim] == before[dim]) and is_known(size == shape[dim])
            if is_same and new_dim not in unchanged:
                unchanged.add(new_dim)
                new_local_shape[new_dim] = local_shape[dim]
                for m, _ in steps:
                    new_placements[m] = shard(new_dim, split_factor(placements[m]))
                break
        else:
            blocks = _block_counts(shape[dim], steps, mesh_shape)
            if blocks is None or before[-1] == 0:
                return None
            blocks_of |= {m: before[dim] * count for m, count in blocks.items()}

    for m, num_blocks in sorted(blocks_of.items()):
        ranks = mesh_shape[m]
        for new_dim, size in enumerate(new_shape):
            start, stop = new_before[new_dim], new_before[new_dim + 1]
            if size != 1 and num_blocks % start == 0 and stop % (num_blocks * ranks) == 0:
                if num_blocks == stop:  # a mesh dim of size 1 on a boundary goes to the next dim
                    continue
                outer_ranks = prod(
                    mesh_shape[k]
                    for k in blocks_of
                    if k < m
                    and sharded_dim(new_placements[k]) == new_dim
                    and blocks_of[k] < num_blocks
                )
                factor = 1 if ranks == 1 else num_blocks // start // outer_ranks
                new_placements[m] = shard(new_dim, factor)
                new_local_shape[new_dim] //= ranks
                break
        else:
            if ranks > 1:
                return None
            new_placements[m] = Replicate()
    if blocks_of and is_interleaved(new_placements, mesh_shape) and not HAS_INTERLEAVED_SHARDS:
        return None
    return LocalView(tuple(new_placements), tuple(new_local_shape))


def elements_before(shape: Sequence[int]) -> list[int]:
    return list(accumulate(shape, mul, initial=1))


def _block_counts(
    size: int, steps: list[tuple[int, int]], mesh_shape: Sequence[int]
) -> dict[int, int] | None:
    """For each mesh dim, the number of equal blocks of the tensor dim that it chunks one by one."""
    blocks: dict[int, int] = {}
    for m, count in steps:
        for earlier in sorted(blocks, key=blocks.__getitem__):
            if count % blocks[earlier] == 0:
                count *= mesh_shape[earlier]
            elif blocks[earlier] % (count * mesh_shape[m]):
                return None
        if size % (count * mesh_shape[m]):
            return None
        blocks[m] = count
    return blocks
