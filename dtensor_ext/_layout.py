"""Placements, and which indices of a tensor each rank holds. Needs no process group."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, product
from operator import mul

from torch.distributed.tensor import DTensor, Partial, Placement, Replicate

from dtensor_ext._torch_internals import (
    Placements,
    is_special_partial,
    shard,
    sharded_dim,
    split_factor,
)

LINEAR = ("sum", "avg")  # the reduce ops that commute with a weighted sum

Runs = tuple[range, ...]  # the indices of one dim, as ascending, non-empty, non-adjacent ranges
ShardSlice = tuple[Runs, ...]  # a shard's global indices: one Runs per dim
Coordinate = tuple[int, ...]


def join(runs: Iterable[range]) -> Runs:
    """Merge ranges that touch or overlap. Their starts must ascend."""
    joined: list[range] = []
    for run in filter(None, runs):
        if joined and run.start <= joined[-1].stop:
            joined[-1] = range(joined[-1].start, max(run.stop, joined[-1].stop))
        else:
            joined.append(run)
    return tuple(joined)


def length(runs: Runs) -> int:
    return sum(map(len, runs))


def slice_shape(indices: ShardSlice) -> tuple[int, ...]:
    return tuple(map(length, indices))


def within(runs: Runs, start: int, stop: int) -> Runs:
    """The indices in [start, stop), counted from `start`."""
    return join(range(max(run.start, start) - start, min(run.stop, stop) - start) for run in runs)


def select(indices: range, positions: Runs) -> Runs:
    """The members of `indices` at `positions`."""
    chosen = (indices[run.start : run.stop] for run in positions)
    if indices.step == 1:
        return join(chosen)
    return join(range(index, index + 1) for run in chosen for index in run)


def with_runs(indices: ShardSlice, dim: int, runs: Runs) -> ShardSlice:
    return (*indices[:dim], runs, *indices[dim + 1 :])


def overlaps(first: Runs, second: Runs) -> Iterator[tuple[int, int, int]]:
    """Each run of common indices, as (offset in `first`, offset in `second`, length)."""
    i = j = before_first = before_second = 0
    while i < len(first) and j < len(second):
        a, b = first[i], second[j]
        start, stop = max(a.start, b.start), min(a.stop, b.stop)
        if start < stop:
            yield before_first + start - a.start, before_second + start - b.start, stop - start
        if a.stop <= b.stop:
            i, before_first = i + 1, before_first + len(a)
        else:
            j, before_second = j + 1, before_second + len(b)


def _chunk(runs: Runs, chunks: int, index: int) -> Runs:
    """Chunk `index` as `torch.chunk` would cut it. Empty if torch returns fewer chunks."""
    step = -(-length(runs) // chunks)
    start, stop = step * index, step * (index + 1)
    kept = []
    for run in runs:
        kept.append(run[max(start, 0) : max(stop, 0)])
        start, stop = start - len(run), stop - len(run)
    return join(kept)


def coordinates(mesh_shape: Sequence[int]) -> list[Coordinate]:
    return list(product(*map(range, mesh_shape)))


def rank_at(coordinate: Sequence[int], mesh_shape: Sequence[int]) -> int:
    """The position of `coordinate` in `coordinates(mesh_shape)`."""
    rank = 0
    for index, size in zip(coordinate, mesh_shape, strict=True):
        rank = rank * size + index
    return rank


def shard_steps(
    placements: Sequence[Placement], mesh_shape: Sequence[int]
) -> list[tuple[int, int, int]]:
    """Each sharding as (tensor dim, mesh dim, split factor), in the order in which it applies.

    A strided shard has two meanings, which differ only on uneven sizes. FSDP x TP's
    [_StridedShard(0, tp), Shard(0)] is a shard order: chunk by TP first, then by FSDP. Any other
    factor is an interleaved shard, as views create: split into `factor` pieces, and chunk each.
    """
    literal = [
        (dim, m, split_factor(placement))
        for m, placement in enumerate(placements)
        if (dim := sharded_dim(placement)) is not None
    ]
    orders: dict[int, list[int]] = {}
    for dim, m, factor in reversed(literal):
        order = orders.setdefault(dim, [])
        pieces = list(accumulate((mesh_shape[earlier] for earlier in order), mul, initial=1))
        if factor not in pieces:
            return literal
        order.insert(pieces.index(factor), m)
    return [(dim, m, 1) for dim, order in orders.items() for m in order]


def is_interleaved(placements: Sequence[Placement], mesh_shape: Sequence[int]) -> bool:
    return any(factor > 1 for _, _, factor in shard_steps(placements, mesh_shape))


def sharded_dims(placements: Sequence[Placement]) -> set[int]:
    return {dim for placement in placements if (dim := sharded_dim(placement)) is not None}


def replicating(
    placements: Sequence[Placement],
    dims: Collection[int] = (),
    partials: Collection[str] | None = None,
) -> Placements:
    """Replace with Replicate each Shard of `dims`, and each Partial whose op is not in `partials`.

    The default keeps every plain Partial. A special one (see `is_special_partial`) is never kept.
    """

    def stays(placement: Placement) -> bool:
        if isinstance(placement, Partial):
            is_allowed = partials is None or placement.reduce_op in partials
            return is_allowed and not is_special_partial(placement)
        return sharded_dim(placement) not in dims

    return tuple(placement if stays(placement) else Replicate() for placement in placements)


def renumbered(placements: Sequence[Placement], new_dim: Callable[[int], int]) -> Placements:
    return tuple(
        p if (dim := sharded_dim(p)) is None else shard(new_dim(dim), split_factor(p))
        for p in placements
    )


@dataclass(frozen=True)
class Layout:
    shape: tuple[int, ...]
    mesh_shape: tuple[int, ...]
    placements: tuple[Placement, ...]

    @staticmethod
    def of(tensor: DTensor) -> "Layout":
        """Specializes symbolic sizes, because the transfers depend on their values."""
        return Layout(tuple(map(int, tensor.shape)), tensor.device_mesh.shape, tensor.placements)

    def resized(self, shape: Sequence[int]) -> "Layout":
        return Layout(tuple(map(int, shape)), self.mesh_shape, self.placements)

    @property
    def slices(self) -> tuple[ShardSlice, ...]:
        """What each rank holds, in the order of `coordinates`."""
        return _shard_slices(self)


@lru_cache(maxsize=4096)
def _shard_slices(layout: Layout) -> tuple[ShardSlice, ...]:
    order = shard_steps(layout.placements, layout.mesh_shape)
    slices = []
    for coordinate in coordinates(layout.mesh_shape):
        indices = [join([range(size)]) for size in layout.shape]
        for dim, m, factor in order:
            pieces = (_chunk(indices[dim], factor, index) for index in range(factor))
            indices[dim] = join(
                run
                for piece in pieces
                for run in _chunk(piece, layout.mesh_shape[m], coordinate[m])
            )
        slices.append(tuple(indices))
    return tuple(slices)
