"""Which placements a view should have. Pure arithmetic on shapes."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import accumulate, product
from math import prod
from operator import mul
from typing import NamedTuple

from torch.distributed.tensor import Placement, Replicate

from dtensor_ext._exchange import Window
from dtensor_ext._layout import (
    Box,
    Layout,
    Runs,
    box_shape,
    cuts,
    is_interleaved,
    join,
    length,
    overlaps,
    sharded_dims,
)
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


class Reshard(NamedTuple):
    target: Layout
    window: Window  # with each group of dims that the view mixes flattened into one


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
    before, new_before = _elements_before(shape), _elements_before(new_shape)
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


def _elements_before(shape: Sequence[int]) -> list[int]:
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


@lru_cache(maxsize=1024)
def cheapest_reshard(source: Layout, new_shape: tuple[int, ...]) -> Reshard:
    """Of the placements that keep each mesh dim on its group of dims, the one that moves least."""
    groups = _groups(source.shape, new_shape)
    held = _flat_boxes(source, [old for old, _ in groups])
    sharded = Window.onto(source, ()).sharded
    options = (_options(p, source.shape, groups) for p in source.placements)

    def candidates() -> Iterator[tuple[tuple[int, ...], Reshard]]:
        for placements in product(*options):
            target = Layout(new_shape, source.mesh_shape, placements)
            wanted = _flat_boxes(target, [new for _, new in groups])
            missing = list(map(_missing, held, wanted))
            # DTensor's other ops are slower and less sure on an interleaved shard, so take one
            # only if it is free, and on one mesh dim, where uneven ones work.
            is_free = HAS_INTERLEAVED_SHARDS and len(placements) == 1 and not any(missing)
            if is_free or not is_interleaved(placements, source.mesh_shape):
                largest = max(prod(box_shape(box)) for box in wanted)
                strided = sum(split_factor(placement) > 1 for placement in placements)
                cost = (max(missing), sum(missing), largest, strided)
                yield cost, Reshard(target, Window(held, wanted, sharded))

    return min(candidates(), key=lambda candidate: candidate[0])[1]


def _groups(shape: Sequence[int], new_shape: Sequence[int]) -> list[tuple[range, range]]:
    """The shortest stretches of old and of new dims that hold the same elements."""
    before, new_before = _elements_before(shape), _elements_before(new_shape)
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


def _flat_boxes(layout: Layout, groups: list[range]) -> tuple[Box, ...]:
    def flat(box: Box, dims: range) -> Runs:
        runs: Runs = (range(1),)
        for dim in dims:
            size = layout.shape[dim]
            if length(box[dim]) == size:
                runs = join(range(run.start * size, run.stop * size) for run in runs)
            else:
                rows = (row * size for run in runs for row in run)
                runs = join(range(r + i.start, r + i.stop) for r in rows for i in box[dim])
        return runs

    return tuple(tuple(flat(box, dims) for dims in groups) for box in layout.boxes)


def _missing(held: Box, wanted: Box) -> int:
    common = (
        sum(count for *_, count in overlaps(*pair)) for pair in zip(held, wanted, strict=True)
    )
    return prod(box_shape(wanted)) - prod(common)
