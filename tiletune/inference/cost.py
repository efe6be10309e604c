"""What a model spends on an image: the arithmetic of its pass over the prompt."""

from collections.abc import Sequence
from contextlib import suppress

from checkpoint.ranks.pulse import beat
from tiletune.data.dataset import Dataset
from tiletune.data.processing.processor import Processor
from tiletune.data.rows.conversation import BadRow

_MEASURED_ROWS = 200


def gflop_per_image(dataset: Dataset, rows: Sequence[int], processor: Processor) -> float | None:
    """Over evenly spaced rows. None if they show no image."""
    flops = images = 0
    for row in rows[:: -(-len(rows) // _MEASURED_ROWS)]:
        beat()
        with suppress(BadRow):
            prompt = processor.prepare(dataset[row].prompt(), generation_prompt=True)
            if prompt and prompt.images:
                flops += processor.architecture.forward_flops(len(prompt.tokens), prompt.canvases)
                images += len(prompt.images)
    return flops / images / 1e9 if images else None
