"""The rows that a plan is made for."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from checkpoint.source import Description
from tiletune.config import Config
from tiletune.data.dataset import open_dataset
from tiletune.data.processing.chat_template import today
from tiletune.data.processing.processor import Processor
from tiletune.data.processing.sample import Canvas, Sample, TiledImage
from tiletune.errors import EXPECTED_ERRORS, UserError, check_flag
from tiletune.families import architecture_of

_SAMPLED_ROWS, _TIMED_ROWS = 2000, 25


class Row(NamedTuple):
    tokens: int
    supervised: int
    canvases: Sequence[Canvas]


@dataclass(frozen=True)
class Workload:
    dearest_sample: Sample  # decides the memory
    dearest: Row
    typical: Sequence[Row]  # decide the time
    explanation: str  # of the dearest
    dataset_rows: int | None = None


def samples_per_rank(batch_size: int, ranks: int, tp: int) -> int:
    """In one step. The ranks of a TP group hold the same ones."""
    return -(-batch_size * tp // ranks)


def choose_workload(
    config: Config, target: Description, tokens: int | None, images: int | None
) -> Workload:
    """The dataset's rows if they are at hand, or else the dearest that the limits allow."""
    note = ""
    if config.data.path and tokens is None and images is None:
        try:
            return _of_dataset(config, target)
        except EXPECTED_ERRORS as error:
            note = f". data.path was not used: {str(error).splitlines()[0]}"
    tokens, images = tokens or config.data.max_tokens, 1 if images is None else images
    check_flag("--tokens, or else data.max_tokens,", tokens, 2**20)
    spec, architecture = target.spec, architecture_of(target.spec)
    canvas = architecture.fullest_canvas()
    image_tokens = images * architecture.image_text(canvas).count(architecture.chat.image_token)
    if images < 0 or tokens < image_tokens + 2:
        raise UserError(
            "--images takes 0 or more, and --tokens at least two more than the images take: "
            f"{max(image_tokens, 0) + 2:,}."
        )
    ids = [0, *[spec.image_token_id] * image_tokens, *[0] * (tokens - image_tokens - 1)]
    supervised = [position > image_tokens for position in range(tokens)]
    sample = Sample(ids, supervised, [TiledImage.blank(spec.vision.tile_size, canvas)] * images)
    row = Row(tokens, sum(supervised), [canvas] * images)
    explanation = f"({tokens:,} tokens, {images} x {canvas.tiles} tiles){note}"
    return Workload(sample, row, [row], explanation)


def _of_dataset(config: Config, target: Description) -> Workload:
    processor, side = Processor(target, config.data, today()), target.spec.vision.tile_size
    dataset = open_dataset(config.data, processor=processor)
    stride = -(-len(dataset) // _SAMPLED_ROWS)
    found = [row for i in range(0, len(dataset), stride) if (row := processor.prepare(dataset[i]))]
    if not found:
        raise UserError("every sampled row is too long.")
    found.sort(key=lambda row: processor.architecture.forward_flops(len(row.tokens), row.canvases))
    rows, last = [Row(len(r.tokens), sum(r.supervised), r.canvases) for r in found], found[-1]
    images = [TiledImage.blank(side, canvas) for canvas in last.canvases]
    step = -(-len(rows) // _TIMED_ROWS)
    return Workload(
        Sample(last.tokens, last.supervised, images),
        rows[-1],
        rows[step // 2 :: step],
        f"{last.origin}, the dearest row sampled",
        len(dataset),
    )
