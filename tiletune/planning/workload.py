"""The micro-batch that a plan is made for."""

from dataclasses import dataclass

from checkpoint.source import Description
from tiletune.config import Config
from tiletune.data.dataset import open_dataset
from tiletune.data.processing.chat_template import today
from tiletune.data.processing.processor import Processor
from tiletune.data.processing.sample import Sample, TiledImage
from tiletune.errors import EXPECTED_ERRORS, UserError, check_flag
from tiletune.families import architecture_of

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
    return Workload(
        [sample] * count, f"{count} x ({tokens:,} tokens, {images} x {canvas.tiles} tiles){note}"
    )


def _dearest_row(config: Config, target: Description) -> tuple[Sample, str]:
    processor, spec = Processor(target, config.data, today()), target.spec
    dataset = open_dataset(config.data, processor=processor)
    stride = -(-len(dataset) // _SAMPLED_ROWS)
    rows = [row for i in range(0, len(dataset), stride) if (row := processor.prepare(dataset[i]))]
    if not rows:
        raise UserError("every sampled row is too long.")
    row = max(rows, key=lambda r: processor.architecture.forward_flops(len(r.tokens), r.canvases))
    images = [TiledImage.blank(spec.vision.tile_size, canvas) for canvas in row.canvases]
    return Sample(row.tokens, row.supervised, images), row.origin
