"""Packing for the families whose image states take the place of tokens in the text."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from tiletune.data.processing.sample import Sample, distinct_images
from tiletune.model.inputs import Inputs, pack_text
from tiletune.model.prefixes import sample_rows


def pack_inline(samples: Sequence[Sample], image_token: int, states_per_tile: int) -> Inputs:
    """All but the encoder's input. The states are those of `distinct_images`, tile by tile."""
    inputs, (images, shown) = pack_text(samples), distinct_images(samples)
    counts = [len(image.pixels) * states_per_tile for image in images]
    states = torch.arange(sum(counts)).split_with_sizes(counts)
    sources = [torch.arange(0)]
    for sample, rows, own in zip(samples, sample_rows(samples), shown, strict=True):
        if own:
            borrowed = sample.tokens[: rows.borrowed].count(image_token)
            sources.append(torch.cat([states[image] for image in own])[borrowed:])
    rows_of_images = (inputs.tokens == image_token).nonzero().flatten()
    return replace(inputs, image_rows=rows_of_images, image_sources=torch.cat(sources))
