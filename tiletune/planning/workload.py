"""The rows that a plan is made for."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from checkpoint.errors import ExpectedError
from checkpoint.source import Description
from tiletune.batching.bundles import Sides, shared_flops
from tiletune.config import Config
from tiletune.data.dataset import open_dataset
from tiletune.data.processing.chat_template import today
from tiletune.data.processing.processor import Prepared, Processor
from tiletune.data.processing.sample import Canvas, Sample, TiledImage
from tiletune.data.rows.conversation import MAX_IMAGES
from tiletune.data.rows.readers.by_objective import READERS
from tiletune.errors import UserError, check_flag
from tiletune.families import architecture_of
from tiletune.families.architecture import Architecture

_SAMPLED_ROWS, _TIMED_ROWS = 2000, 25


class Row(NamedTuple):
    """Of a pair, the sums over both sides."""

    tokens: int
    supervised: int
    canvases: Sequence[Canvas]
    forward_flops: int

    @classmethod
    def of(cls, sides: Sides, architecture: Architecture[Any]) -> "Row":
        tokens = sum(len(side.tokens) for side in sides)
        supervised = sum(sum(side.supervised) for side in sides)
        return cls(tokens, supervised, sides[0].canvases, shared_flops(sides, architecture))


@dataclass(frozen=True)
class Workload:
    dearest_sides: Sides  # decide the memory
    dearest: Row
    typical: Sequence[Row]  # decide the time
    explanation: str  # of the dearest
    dataset_rows: int | None = None

    def micro_batch(self, rows: int, tile_size: int) -> dict[int, list[Sample]]:
        """Of the dearest row, with other images in each copy."""

        def sample(row: int, side: Prepared) -> Sample:
            blanks = (TiledImage.blank(tile_size, canvas) for canvas in side.canvases)
            images = [replace(i, content=row * MAX_IMAGES + n) for n, i in enumerate(blanks)]
            return Sample(side.tokens, side.supervised, images)

        return {row: [sample(row, side) for side in self.dearest_sides] for row in range(rows)}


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
        except ExpectedError as error:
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
    sample = Prepared("", ids, supervised, [], [canvas] * images, False, tuple(range(images)))
    sides = [sample] * (2 if config.train.objective == "dpo" else 1)
    row, answers = Row.of(sides, architecture), "2 answers of " * (len(sides) > 1)
    explanation = f"({answers}{tokens:,} tokens, {images} x {canvas.tiles} tiles){note}"
    return Workload(sides, row, [row], explanation)


def _of_dataset(config: Config, target: Description) -> Workload:
    processor = Processor(target, config.data, today())
    dataset = open_dataset(config.data, processor, READERS[config.train.objective])
    sampled = range(0, len(dataset), -(-len(dataset) // _SAMPLED_ROWS))
    found = [
        [replace(side, contents=tuple(range(len(side.images)))) for side in sides]
        for index in sampled
        if (sides := processor.prepare_sides(dataset[index]))
    ]
    if not found:
        raise UserError("every sampled row is too long.")
    found.sort(key=lambda sides: shared_flops(sides, processor.architecture))
    rows = [Row.of(sides, processor.architecture) for sides in found]
    step = -(-len(rows) // _TIMED_ROWS)
    explanation = f"{found[-1][0].origin}, the dearest row sampled"
    return Workload(found[-1], rows[-1], rows[step // 2 :: step], explanation, len(dataset))
