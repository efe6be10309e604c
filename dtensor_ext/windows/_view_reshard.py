"""Chooses the placements of a view that needs communication. Pure arithmetic on shapes."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import product
from math import prod
from typing import NamedTuple

from torch.distributed.tensor import Placement, Replicate

from dtensor_ext._exchange import Window
from dtensor_ext._layout import (
    Layout,
    Runs,
    ShardSlice,
    is_interleaved,
    join,
    length,
    overlaps,
    slice_shape,
)
from dtensor_ext._torch_internals import HAS_INTERLEAVED_SHARDS, shard, sharded_dim, split_factor
from dtensor_ext._view_plan import elements_before


class Reshard(NamedTuple):
    target: Layout
    window: Window  # over the tensor with each of `_groups` flattened into one dim


@lru_cache(maxsize=1024)
def cheapest_reshard(source: Layout, new_shape: tuple[int, ...]) -> Reshard:
    """The target that moves the least data, with each mesh dim kept within its group of dims."""
    groups = _groups(source.shape, new_shape)
    held = _flat_slices(source, [old for old, _ in groups])
    sharded = Window.onto(source, ()).sharded
    options = (_options(p, source.shape, groups) for p in source.placements)

    def candidates() -> Iterator[tuple[tuple[int, ...], Reshard]]:
        for placements in product(*options):
            target = Layout(new_shape, source.mesh_shape, placements)
            wanted = _flat_slices(target, [new for _, new in groups])
            missing = list(map(_missing, held, wanted))
            # Other DTensor ops are slower and less reliable on an interleaved shard. Allow one only
            # if it moves no data and the mesh is 1-D, where uneven interleaved shards work.
            is_free = HAS_INTERLEAVED_SHARDS and len(placements) == 1 and not any(missing)
            if is_free or not is_interleaved(placements, source.mesh_shape):
                largest = max(prod(slice_shape(indices)) for indices in wanted)
                strided = sum(split_factor(placement) > 1 for placement in placements)
                cost = (max(missing), sum(missing), largest, strided)
                yield cost, Reshard(target, Window(held, wanted, sharded))

    return min(candidates(), key=lambda candidate: candidate[0])[1]


def _groups(shape: Sequence[int], new_shape: Sequence[int]) -> list[tuple[range, range]]:
    """Pairs of old and new dims with the same elements, such as (6,) and (2, 3) in a view."""
    before, new_before = elements_before(shape), elements_before(new_shape)
    total = before[-1]
    inner = sorted(set(before) & set(new_before) - {1, total}) if total else []
    ends = [0, *map(before.index, inner), len(shape)]
    new_ends = [0, *map(new_before.index, inner), len(new_shape)]
    return [(range(*ends[g : g + 2]), range(*new_ends[g : g + 2])) for g in range(len(inner) + 1)]


def _options(
    placement: Placement, shape: Sequence[int], groups: list[tuple[range, range]]
) -> list[Placement]:
    dim = sharded_dim(placement)
    if dim is None:
        return [placement]
    old, new = next(group for group in groups if dim in group[0])
    factor = split_factor(placement)
    factors = sorted({1, factor, factor * max(prod(shape[old.start : dim]), 1)})
    return [shard(new_dim, f) for new_dim in new for f in factors] or [Replicate()]


def _flat_slices(layout: Layout, groups: list[range]) -> tuple[ShardSlice, ...]:
    def flat(indices: ShardSlice, dims: range) -> Runs:
        runs: Runs = (range(1),)
        for dim in dims:
            size = layout.shape[dim]
            if length(indices[dim]) == size:
                runs = join(range(run.start * size, run.stop * size) for run in runs)
            else:
                rows = (row * size for run in runs for row in run)
                runs = join(range(r + i.start, r + i.stop) for r in rows for i in indices[dim])
        return runs

    return tuple(tuple(flat(indices, dims) for dims in groups) for indices in layout.slices)


def _missing(held: ShardSlice, wanted: ShardSlice) -> int:
    pairs = zip(held, wanted, strict=True)
    common = (sum(count for *_, count in overlaps(*pair)) for pair in pairs)
    return prod(slice_shape(wanted)) - prod(common)
