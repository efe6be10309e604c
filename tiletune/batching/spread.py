"""Sharing a batch between ranks and micro-batches so that none waits for another."""

import heapq
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tiletune.data.processing.sample import Canvas


@dataclass(frozen=True)
class Capacity:
    """A micro-batch's limit in bytes, in place of a count."""

    room: float
    sample_bytes: Callable[[int, Sequence[Canvas]], float]  # from its tokens and images


def spread(costs: Sequence[int], ranks: int, micro_batch_size: int) -> list[list[list[int]]]:
    """Sample positions by [round][rank]. Some micro-batches may be empty.

    Ranks meet in every layer, so a round lasts as long as its dearest micro-batch. Each sample,
    dearest first, joins the cheapest micro-batch with room, and alike ones share a round.
    """
    return _spread(costs, ranks, -(-len(costs) // (ranks * micro_batch_size)), micro_batch_size)


def spread_within(
    costs: Sequence[int], sizes: Sequence[float], ranks: int, room: float
) -> list[list[list[int]]]:
    """In few rounds, with `sizes` that sum to at most `room`. A larger sample runs alone."""
    room = max(room, 1)
    rounds = math.ceil(sum(min(size, room) for size in sizes) / (ranks * room))
    while rounds * ranks < len(costs):
        by_round = _spread(costs, ranks, rounds, len(costs))
        shared = (members for by_rank in by_round for members in by_rank if len(members) > 1)
        if all(sum(sizes[sample] for sample in members) <= room for members in shared):
            return by_round
        rounds += 1 + rounds // 16
    return spread(costs, ranks, 1)


def _spread(costs: Sequence[int], ranks: int, rounds: int, most: int) -> list[list[list[int]]]:
    bins: list[list[int]] = [[] for _ in range(rounds * ranks)]
    with_room = [(0, index) for index in range(len(bins))]
    for sample in sorted(range(len(costs)), key=costs.__getitem__, reverse=True):
        load, index = heapq.heappop(with_room)
        bins[index].append(sample)
        if len(bins[index]) < most:
            heapq.heappush(with_room, (load + costs[sample], index))
    bins.sort(key=lambda members: sum(costs[sample] for sample in members), reverse=True)
    return [bins[start : start + ranks] for start in range(0, len(bins), ranks)]
