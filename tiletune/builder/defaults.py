"""Config defaults that depend on the checkpoint, for training and for inference."""

from dataclasses import fields
from pathlib import Path

from checkpoint.assets.bundle import DEFAULTS_FILE
from checkpoint.open import find_folder
from checkpoint.run_layout import run_of
from checkpoint.source import Description
from tiletune.config.schema import Columns, Config
from tiletune.migrations.run_v1 import read_record
from tiletune.models.registry import family_of

_LEAST_NEW_TOKENS = 256


def set_training_defaults(config: Config, source: Description) -> None:
    """Changes `config` in place, so that the run records the values that it used."""
    model, family = config.model, family_of(source.spec)
    resized = source.spec.resized(model.tile_size, model.max_tiles)
    model.resize = model.resize or family_of(resized).resize_rule(None, source.spec)
    if config.train.objective == "dpo":
        config.lora.dropout = 0.0  # as in TRL: the reference model has no dropout
    if config.train.steps == 0:  # it only exports
        return
    data, is_fine_tune = config.data, DEFAULTS_FILE in source.assets.files
    fit = family.image_fit() if is_fine_tune else next(iter(family.image_fits), None)
    data.image_fit = data.image_fit or fit
    # An SFT run may teach another task, so only DPO inherits the question.
    for name in ("system", "prompt") if config.train.objective == "dpo" else ("system",):
        if f"data.{name}" in config.defaulted and not getattr(data, name):
            setattr(data, name, source.assets.settings(DEFAULTS_FILE).get(name))
    if source.spec.numerics == "meta" and not config.lora.adapter:
        model.numerics = model.numerics or "transformers"  # final/ is exported for transformers


def set_inference_defaults(config: Config, model: Description) -> None:
    """Changes `config` in place, to give a fine-tune the prompts and columns it was trained on."""
    data, run = config.data, run_behind(config)
    trained = ((run and read_record(run)) or {}).get("settings", {})
    exported = model.assets.settings(DEFAULTS_FILE)
    for name in ("prompt", "system", "caption_prompt"):
        value = exported.get(name) or trained.get(f"data.{name}")
        is_outranked = name == "prompt" and "data.caption_prompt" not in config.defaulted
        if value and f"data.{name}" in config.defaulted and not is_outranked:
            setattr(data, name, value)
    if "data.pdf_dpi" in config.defaulted:
        data.pdf_dpi = trained.get("data.pdf_dpi")
    if data.columns == Columns() and "data.ignore_columns" in config.defaulted:
        columns = {f.name: trained.get(f"data.columns.{f.name}") or None for f in fields(Columns)}
        data.columns, data.columns_are_optional = Columns(**columns), True
        data.ignore_columns = trained.get("data.ignore_columns", [])


def default_max_new_tokens(model: Description) -> int:
    """Enough for the answers that the model was trained on."""
    stated = model.assets.settings(DEFAULTS_FILE).get("max_new_tokens", 0)
    return max(int(stated), _LEAST_NEW_TOKENS)


def saved_prompts(model: Description) -> dict[str, str]:
    """The prompts saved with the model, keyed by their names in messages."""
    stated = model.assets.settings(DEFAULTS_FILE)
    titles = {"prompt": "question", "system": "system prompt"}
    return {title: stated[name] for name, title in titles.items() if name in stated}


def prompts_notice(model: Description, *folders: Path) -> str | None:
    if not (prompts := saved_prompts(model)):
        return None
    named = " and ".join(f"the {title} {text!r:.200}" for title, text in prompts.items())
    return (
        f"{DEFAULTS_FILE} in {', '.join(map(str, folders))} holds {named}. To publish without "
        "that, run the training command with checkpoint.save_prompts=false."
    )


def run_behind(config: Config) -> Path | None:
    """The run that trained the model, if the model still lies in its folder."""
    return run_of(find_folder(config.lora.adapter or config.checkpoint.path, weights=False))
