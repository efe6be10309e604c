"""Refuses a run that would change no weight, distort its images or leave chat tokens untrained."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress

from checkpoint.keys import EMBEDDING
from checkpoint.source import Source
from checkpoint.spec import ModelSpec
from tiletune.builder.lora import LoraPlan
from tiletune.config.schema import PARTS, Config
from tiletune.data.conversation import BadRow, RowProblem
from tiletune.data.files.image_file import upright_size
from tiletune.data.fit_choice import stretch_refusal
from tiletune.data.image_fit import Size
from tiletune.data.processor import Processor
from tiletune.errors import UserError
from tiletune.models.registry import POSITION_TABLES, family_of, tensor_shapes
from tiletune.training.datasets import RunData, Split

NO_IMAGES = (
    "No row has an image, so only the decoder can learn, and train.trainable leaves it out. "
    "Add decoder to train.trainable, or name the images with data.columns.image."
)
_SAMPLED_ROWS, _MEASURED_ROWS, _MEASURED_IMAGES = 32, 200, 4
# Weight decay shrinks an embedding that gets no gradient by many orders of magnitude.
_UNTRAINED_BELOW = 0.01


def trained_parts(config: Config, spec: ModelSpec, lora: LoraPlan | None) -> set[str]:
    """A subset of PARTS and "table". With LoRA, the adapted layers decide it."""
    part_of = family_of(spec).part_of
    if lora:
        parts = set(map(part_of, lora.layers)) - {"unused"}
        return parts | {"table"} if lora.train_tables else parts
    trained = (name for name in tensor_shapes(spec) if part_of(name) in config.train.trainable)
    return {"table" if name in POSITION_TABLES else part_of(name) for name in trained}


def idle_key_notices(config: Config, spec: ModelSpec, lora: LoraPlan | None) -> Iterator[str]:
    """Only warnings, since a sweep may freeze a part, and stored runs may have such keys."""
    for part in sorted({*PARTS, "table"} - trained_parts(config, spec, lora)):
        if getattr(config.optimizer, f"{part}_lr"):
            key = "lora.train_tables" if lora and part == "table" else "train.trainable"
            yield f"Warning: optimizer.{part}_lr has no effect on what is frozen. See {key}."


def refuse_idle_run(config: Config, spec: ModelSpec, data: RunData, lora: LoraPlan | None) -> None:
    if not data.steps:  # it only exports
        return
    parts = trained_parts(config, spec, lora)
    if not data.training.dataset.rows_with_images:
        if "decoder" not in parts:
            adapter = " lora.adapter has to adapt the decoder too." if config.lora.adapter else ""
            raise UserError(f"No weight can change. {NO_IMAGES}{adapter}")
        parts = {"decoder"}
    own_rates = {f"{part}_lr": getattr(config.optimizer, f"{part}_lr") for part in sorted(parts)}
    keys = {"lr" if rate is None else key for key, rate in own_rates.items()}
    if not any(getattr(config.optimizer, key) for key in keys):
        raise UserError(
            f"No weight can change, since optimizer.{min(keys)} is 0. Raise it, or set "
            "train.steps=0 to export without training."
        )


def refuse_untrained_tokens(source: Source, processor: Processor) -> None:
    """For a run with a frozen embedding. Compares the chat tokens' norms with those of a sample."""
    text = source.description.spec.text

    def norm(token: int) -> float:
        vector = source.read(EMBEDDING, (slice(token, token + 1), slice(0, text.hidden_size)))
        return float(vector.float().norm())

    sampled = sorted(norm(text.vocab_size * i // _SAMPLED_ROWS) for i in range(_SAMPLED_ROWS))
    floor = _UNTRAINED_BELOW * sampled[-_SAMPLED_ROWS // 4]
    untrained = [token for token in processor.turn_markers if norm(token) < floor]
    if not untrained:
        return
    names = ", ".join(processor.decode([token], keep_special=True) for token in untrained)
    raise UserError(
        f"The embeddings of {names} are untrained, as in a base model, and this run "
        "would leave them so. The model may not learn to end its turn. Start from the Instruct "
        "release, or train without LoRA and with decoder in train.trainable."
    )


def refuse_stretching(split: Split, processors: Sequence[Processor]) -> None:
    """For a new run that leaves data.image_fit to its default."""
    samples, sizes = split.order.samples, Counter[Size]()
    for index in samples[:: max(len(samples) // _MEASURED_ROWS, 1)]:
        with suppress(BadRow, RowProblem):  # which is reported when its step comes
            images = split.dataset[index].images[:_MEASURED_IMAGES]
            sizes.update(upright_size(image, split.processor.decoding) for image in images)
    for processor in processors:
        if refusal := stretch_refusal(processor, sizes):
            raise UserError(refusal)
