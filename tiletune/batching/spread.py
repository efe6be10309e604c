"""Sharing a batch between ranks and micro-batches so that none waits for another."""

import heapq
from collections.abc import Sequence

from checkpoint.spec import ModelSpec
from tiletune.families.mllama.image_inputs import distinct_padding_tiles


def forward_flops(spec: ModelSpec, tokens: int, image_tiles: Sequence[int]) -> int:
    """The matrix work of one sample's forward pass, short of the LM head."""
    text, vision = spec.text, spec.vision
    kv_weights = 2 * text.width * text.kv_heads * text.head_width
    other_weights = 2 * text.width**2 + 3 * text.width * text.mlp_width
    cross_layers = len(text.cross_layers) if image_tiles else 0
    self_layers = text.layers - len(text.cross_layers)
    products = self_layers * tokens * (kv_weights + other_weights + tokens * text.width)
    products += cross_layers * tokens * other_weights
    encoder_weights = 4 * vision.width**2 + 2 * vision.width * vision.mlp_width
    for tiles in image_tiles:
        real = tiles * vision.tokens_per_tile
        rows = real + distinct_padding_tiles(tiles, vision) * vision.tokens_per_tile
        pairs = real * rows + (rows - real) * real
        layer = rows * encoder_weights + 2 * pairs * vision.width
        products += (vision.layers + vision.global_layers) * layer
        products += rows * vision.output_width * text.width
        products += cross_layers * (rows * kv_weights + 2 * tokens * real * text.width)
    return 2 * products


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
