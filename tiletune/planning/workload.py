"""The micro-batch that a plan is made for."""

from dataclasses import dataclass

import torch

from checkpoint.source import Description
from checkpoint.spec import ModelSpec
from tiletune.batching.spread import forward_flops
from tiletune.config import Config
from tiletune.data.dataset import open_dataset
from tiletune.data.processing.chat_template import today
from tiletune.data.processing.processor import Processor
from tiletune.data.processing.sample import Sample, TiledImage
from tiletune.errors import EXPECTED_ERRORS, UserError

_SAMPLED_ROWS = 2000


@dataclass(frozen=True)
class Workload:
    samples: list[Sample]  # one micro-batch
    explanation: str


def choose_workload(
    config: Config, target: Description, tokens: int | None, images: int | None
) -> Workload:
    """The dataset's dearest sample if it is at hand, or else the dearest that the limits allow."""
    count, note = config.train.micro_batch_size, ""
    if config.data.path and tokens is None and images is None:
        try:
            sample, origin = _dearest_row(config, target)
            return Workload([sample] * count, f"{count} x {origin}, the dearest row sampled")
        except EXPECTED_ERRORS as error:
            note = f". data.path was not used: {str(error).splitlines()[0]}"
    tokens, images = tokens or config.data.max_tokens, 1 if images is None else images
    if images < 0 or tokens < images + 2:
        raise UserError("--images takes 0 or more, and --tokens at least two more than that.")
    spec = target.spec
    ids = [0, *[spec.image_token_id] * images, *[0] * (tokens - images - 1)]
    supervised = [position > images for position in range(tokens)]
    sample = Sample(ids, supervised, [_blank(spec, 1, spec.vision.max_tiles)] * images)
    return Workload(
        [sample] * count,
        f"{count} x ({tokens:,} tokens, {images} x {spec.vision.max_tiles} tiles){note}",
    )


def _dearest_row(config: Config, target: Description) -> tuple[Sample, str]:
    processor, spec = Processor(target, config.data, today()), target.spec
    dataset = open_dataset(config.data, processor=processor)
    stride = -(-len(dataset) // _SAMPLED_ROWS)
    rows = [row for i in range(0, len(dataset), stride) if (row := processor.prepare(dataset[i]))]
    if not rows:
        raise UserError("every sampled row is too long.")
    row = max(rows, key=lambda r: forward_flops(spec, len(r.tokens), [h * w for h, w in r.layouts]))
    images = [_blank(spec, *layout) for layout in row.layouts]
    return Sample(row.tokens, row.supervised, images), row.origin


def _blank(spec: ModelSpec, rows: int, columns: int) -> TiledImage:
    side = spec.vision.tile_size
    return TiledImage(torch.zeros(rows * columns, 3, side, side, dtype=torch.uint8), rows, columns)
