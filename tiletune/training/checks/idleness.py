"""Settings that would change nothing: a whole run is refused, and a single key is named."""

from collections.abc import Iterator

from checkpoint.families import POSITION_TABLES, tensor_shapes
from checkpoint.spec import ModelSpec
from tiletune.assembly.lora_plan import LoraPlan
from tiletune.config import PARTS, Config
from tiletune.errors import UserError
from tiletune.families import architecture_of
from tiletune.training.datasets import RunData

NO_IMAGES = (
    "No row has an image, so only the decoder can learn, and train.trainable leaves it out. "
    "Add decoder to train.trainable, or name the images with data.columns.image."
)


def trained_parts(config: Config, spec: ModelSpec, lora: LoraPlan | None) -> set[str]:
    """Of PARTS and "table". An adapter that is trained on decides them itself."""
    part_of = architecture_of(spec).part_of
    if lora:
        return {*map(part_of, lora.layers), *["table"] * lora.train_tables} - {"unused"}
    trained = (name for name in tensor_shapes(spec) if part_of(name) in config.train.trainable)
    return {"table" if name in POSITION_TABLES else part_of(name) for name in trained}


def idle_key_notices(config: Config, spec: ModelSpec, lora: LoraPlan | None) -> Iterator[str]:
    """Not refusals: a sweep may leave a part frozen, and stored runs may have such keys."""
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
            adapter = " lora.adapter has to adapt the decoder too." * bool(config.lora.adapter)
            raise UserError(f"No weight can change. {NO_IMAGES}{adapter}")
        parts = {"decoder"}
    own_rates = {f"{part}_lr": getattr(config.optimizer, f"{part}_lr") for part in sorted(parts)}
    keys = {"lr" if rate is None else key for key, rate in own_rates.items()}
    if not any(getattr(config.optimizer, key) for key in keys):
        raise UserError(
            f"No weight can change, since optimizer.{min(keys)} is 0. Raise it, or set "
            "train.steps=0 to export without training."
        )
