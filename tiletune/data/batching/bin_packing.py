"""Bin packing of a step's rows into micro-batches, so that ranks finish together."""

import heapq
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tiletune.data.processor import Prepared
from tiletune.data.sample import Canvas
from tiletune.models.common.sample_packing import shared_prefixes
from tiletune.models.family import Family

RowSamples = Sequence[Prepared]  # a row's one sample, or the two of a pair, which never part
Assignment = list[list[list[int]]]  # rows' positions by [round][rank]


@dataclass(frozen=True)
class Capacity:
    """A micro-batch's limit: `room` in bytes or, without it, what so many `rows` take."""

    sample_bytes: Callable[[int, Sequence[Canvas]], float]  # from its tokens and images
    room: float | None = None
    rows: int = 1


def assign_micro_batches(
    batch: Sequence[RowSamples], family: Family[Any], ranks: int, limit: int | Capacity
) -> Assignment:
    """The quickest of several ways to cut up the rows that images link. A number counts rows."""

    def flops(rows: Iterable[int]) -> int:
        return shared_flops([side for row in rows for side in batch[row]], family)

    size, room = _measure(batch, limit)
    groups = linked([{content for side in row for content in side.contents} for row in batch])
    ways, most = [], max(map(len, groups), default=1)
    while True:
        parts = [part for group in groups for part in _cut(group, most, size, room)]
        ways.append(
            [
                [[row for part in members for row in parts[part]] for members in by_rank]
                for by_rank in bin_pack([*map(flops, parts)], [*map(size, parts)], ranks, room)
            ]
        )
        if (most := max(map(len, parts), default=1)) == 1:
            return min(ways, key=lambda way: sum(max(map(flops, by_rank)) for by_rank in way))
        most = -(-most // 2)


def shared_flops(samples: Sequence[Prepared], family: Family[Any]) -> int:
    """Of one forward pass over all of them."""
    flops = family.forward_flops
    texts = sum(flops(len(s.tokens), s.canvases) - flops(0, s.canvases) for s in samples)
    prefix_length = sum(flops(tokens, ()) for _, _, tokens in shared_prefixes(samples))
    return texts - prefix_length + flops(0, _distinct_canvases(samples))


def linked(keys: Sequence[Iterable[Hashable]]) -> list[list[int]]:
    """The positions that a common key links, however indirectly, in the order they first come."""
    leaders = list(range(len(keys)))

    def leader(position: int) -> int:
        while leaders[position] != position:
            leaders[position] = leaders[leaders[position]]
            position = leaders[position]
        return position

    first: dict[Hashable, int] = {}
    for position, own in enumerate(keys):
        for key in own:
            lower, higher = sorted((leader(position), leader(first.setdefault(key, position))))
            leaders[higher] = lower
    groups = defaultdict(list)
    for position in range(len(keys)):
        groups[leader(position)].append(position)
    return list(groups.values())


def _distinct_canvases(samples: Sequence[Prepared]) -> list[Canvas]:
    pairs = (pair for s in samples for pair in zip(s.contents, s.canvases, strict=True))
    return list(dict(pairs).values())


def _measure(
    batch: Sequence[RowSamples], limit: int | Capacity
) -> tuple[Callable[[Sequence[int]], float], float]:
    """The size of some rows that run together, and a micro-batch's room, in one unit."""
    if isinstance(limit, int):
        return len, limit

    def size(rows: Sequence[int]) -> float:
        samples = [side for row in rows for side in batch[row]]
        return limit.sample_bytes(sum(len(s.tokens) for s in samples), _distinct_canvases(samples))

    if limit.room is not None:
        return size, limit.room
    largest = max((size([row]) for row in range(len(batch))), default=1)
    return lambda rows: max(size(rows) / largest, 1), limit.rows


def _cut(
    group: list[int], most: int, size: Callable[[Sequence[int]], float], room: float
) -> Iterator[list[int]]:
    """Into few and even parts that fit."""
    count = -(-len(group) // most)
    while True:
        parts = [
            group[len(group) * n // count : len(group) * (n + 1) // count] for n in range(count)
        ]
        if all(len(part) == 1 or size(part) <= room for part in parts):
            yield from parts
            return
        count = min(count + 1 + count // 16, len(group))


def bin_pack(
    costs: Sequence[int], sizes: Sequence[float], ranks: int, room: float
) -> list[list[list[int]]]:
    """Positions by [round][rank], in few rounds. Some micro-batches may be empty.

    A micro-batch's `sizes` sum to at most `room`, and a larger item runs alone. Ranks meet in every
    layer, so a round lasts as long as its dearest micro-batch, and alike ones share a round.
    """
    room = max(room, 1)
    rounds = math.ceil(sum(min(size, room) for size in sizes) / (ranks * room))
    while (bins := _filled(costs, sizes, rounds * ranks, room)) is None:
        rounds += 1 + rounds // 16
    bins.sort(key=lambda members: sum(costs[item] for item in members), reverse=True)
    return [bins[start : start + ranks] for start in range(0, len(bins), ranks)]


def _filled(
    costs: Sequence[int], sizes: Sequence[float], count: int, room: float
) -> list[list[int]] | None:
    """Each item, dearest first, joins the cheapest bin with room. None if that leaves one over."""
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
