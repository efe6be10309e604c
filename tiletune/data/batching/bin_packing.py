"""Bin packing of a step's rows into micro-batches, so that ranks finish together."""

import heapq
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from tiletune.data.processor import Prepared
from tiletune.data.sample import Canvas
from tiletune.models.common.sample_packing import shared_prefixes
from tiletune.models.family import Family

RowSamples = Sequence[Prepared]  # one sample, or a preference pair's chosen and rejected
Assignment = list[
    list[list[int]]
]  # positions in the global batch, by [accumulation step][data rank]


@dataclass(frozen=True)
class Capacity:
    """A micro-batch's memory limit: `room` bytes or, if None, `rows` times the largest row."""

    sample_bytes: Callable[[int, Sequence[Canvas]], float]  # from token count and images
    room: float | None = None
    rows: int = 1


def assign_micro_batches(
    batch: Sequence[RowSamples], family: Family[Any], ranks: int, limit: int | Capacity
) -> Assignment:
    """Bin-pack a global batch. An int `limit` is the number of rows per micro-batch.

    Rows that share an image are cheaper together, but large groups balance badly. So the groups
    are cut ever smaller, and the assignment with the lowest estimated step time wins.
    """

    def flops(rows: Iterable[int]) -> int:
        return shared_flops([side for row in rows for side in batch[row]], family)

    size, room = _measure(batch, limit)
    groups = linked([{content for side in row for content in side.contents} for row in batch])
    candidates, max_rows = [], max(map(len, groups), default=1)
    while True:
        parts = [part for group in groups for part in _split_group(group, max_rows, size, room)]
        candidates.append(
            [
                [[row for part in members for row in parts[part]] for members in by_rank]
                for by_rank in bin_pack([*map(flops, parts)], [*map(size, parts)], ranks, room)
            ]
        )
        if (max_rows := max(map(len, parts), default=1)) == 1:
            return min(
                candidates, key=lambda plan: sum(max(map(flops, by_rank)) for by_rank in plan)
            )
        max_rows = -(-max_rows // 2)


def shared_flops(samples: Sequence[Prepared], family: Family[Any]) -> int:
    """Forward FLOPs of the samples packed together. Shared images and prefixes count once."""
    flops = family.forward_flops
    text_flops = sum(flops(len(s.tokens), s.canvases) - flops(0, s.canvases) for s in samples)
    prefix_flops = sum(flops(tokens, ()) for _, _, tokens in shared_prefixes(samples))
    return text_flops - prefix_flops + flops(0, _distinct_canvases(samples))


def linked(keys: Sequence[Iterable[Hashable]]) -> list[list[int]]:
    """Connected components: the positions joined by a shared key, in order of first appearance."""
    parents = list(range(len(keys)))

    def root(position: int) -> int:
        while parents[position] != position:
            parents[position] = parents[parents[position]]
            position = parents[position]
        return position

    first: dict[Hashable, int] = {}
    for position, own in enumerate(keys):
        for key in own:
            lower, higher = sorted((root(position), root(first.setdefault(key, position))))
            parents[higher] = lower
    groups = defaultdict(list)
    for position in range(len(keys)):
        groups[root(position)].append(position)
    return list(groups.values())


def _distinct_canvases(samples: Sequence[Prepared]) -> list[Canvas]:
    pairs = (pair for s in samples for pair in zip(s.contents, s.canvases, strict=True))
    return list(dict(pairs).values())


def _measure(
    batch: Sequence[RowSamples], limit: int | Capacity
) -> tuple[Callable[[Sequence[int]], float], float]:
    """A function that sizes a set of rows, and a micro-batch's capacity in the same unit."""
    if isinstance(limit, int):
        return len, limit

    def size(rows: Sequence[int]) -> float:
        samples = [side for row in rows for side in batch[row]]
        return limit.sample_bytes(sum(len(s.tokens) for s in samples), _distinct_canvases(samples))

    if limit.room is not None:
        return size, limit.room
    largest = max((size([row]) for row in range(len(batch))), default=1)
    return lambda rows: max(size(rows) / largest, 1), limit.rows


def _split_group(
    group: list[int], max_rows: int, size: Callable[[Sequence[int]], float], room: float
) -> list[list[int]]:
    """Split a group into few, even parts that each fit a micro-batch."""
    count = -(-len(group) // max_rows)
    while True:
        parts = [
            group[len(group) * n // count : len(group) * (n + 1) // count] for n in range(count)
        ]
        if all(len(part) == 1 or size(part) <= room for part in parts):
            return parts
        count = min(count + 1 + count // 16, len(group))


def bin_pack(
    costs: Sequence[int], sizes: Sequence[float], ranks: int, room: float
) -> list[list[list[int]]]:
    """Item indices by [accumulation step][data rank], in few steps. Some bins may be empty.

    A bin's `sizes` sum to at most `room`, and a larger item gets a bin to itself. FSDP syncs the
    ranks in every layer, so all wait for the costliest bin. Bins of similar cost run together.
    """
    room = max(room, 1)
    rounds = math.ceil(sum(min(size, room) for size in sizes) / (ranks * room))
    while (bins := _greedy_fill(costs, sizes, rounds * ranks, room)) is None:
        rounds += 1 + rounds // 16
    bins.sort(key=lambda members: sum(costs[item] for item in members), reverse=True)
    return [bins[start : start + ranks] for start in range(0, len(bins), ranks)]


def _greedy_fill(
    costs: Sequence[int], sizes: Sequence[float], count: int, room: float
) -> list[list[int]] | None:
    """Put each item, costliest first, into the cheapest bin with room. None if one fits nowhere."""
    bins: list[list[int]] = [[] for _ in range(count)]
    with_room = [(0, index, 0.0) for index in range(count)]  # cost, bin, size
    for item in sorted(range(len(costs)), key=costs.__getitem__, reverse=True):
        while with_room and bins[with_room[0][1]] and with_room[0][2] + sizes[item] > room:
            heapq.heappop(with_room)
        if not with_room:
            return None
        cost, index, size = with_room[0]
        bins[index].append(item)
        heapq.heapreplace(with_room, (cost + costs[item], index, size + sizes[item]))
    return bins
