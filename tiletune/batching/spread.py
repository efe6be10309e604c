"""Sharing a batch between ranks and micro-batches so that none waits for another."""

import heapq
import math
from collections.abc import Sequence


def spread(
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
