"""Sharing a batch between ranks and micro-batches so that none waits for another."""

import heapq
from collections.abc import Sequence


def spread(costs: Sequence[int], ranks: int, micro_batch_size: int) -> list[list[list[int]]]:
    """Sample positions by [round][rank]. Some micro-batches may be empty.

    Ranks meet in every layer, so a round lasts as long as its dearest micro-batch. Each sample,
    dearest first, joins the cheapest micro-batch with room, and alike ones share a round.
    """
    rounds = -(-len(costs) // (ranks * micro_batch_size))
    bins: list[list[int]] = [[] for _ in range(rounds * ranks)]
    with_room = [(0, index) for index in range(len(bins))]
    for sample in sorted(range(len(costs)), key=costs.__getitem__, reverse=True):
        load, index = heapq.heappop(with_room)
        bins[index].append(sample)
        if len(bins[index]) < micro_batch_size:
            heapq.heappush(with_room, (load + costs[sample], index))
    bins.sort(key=lambda members: sum(costs[sample] for sample in members), reverse=True)
    return [bins[start : start + ranks] for start in range(0, len(bins), ranks)]
