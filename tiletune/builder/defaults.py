"""Config defaults that depend on the checkpoint, for training and for inference."""

from copy import deepcopy
from dataclasses import fields
from pathlib import Path

from checkpoint.assets.bundle import DEFAULTS_FILE
from checkpoint.open import describe, find_folder
from checkpoint.run_layout import run_of
from checkpoint.source import Description
from tiletune.config.schema import Columns, Config, LoraConfig, ModelConfig
from tiletune.migrations.run_v1 import read_record
from tiletune.models.family import added_fit
from tiletune.models.registry import family_of

_LEAST_NEW_TOKENS = 256


def set_training_defaults(config: Config, source: Description) -> None:
    """Changes `config` in place, so that the run records the values that it used."""
    model = config.model
    resized = source.spec.resized(model.tile_size, model.max_tiles, max_pixels=model.max_pixels)
    model.resize = model.resize or family_of(resized).resize_rule(None, source.spec)
    if config.train.objective == "dpo":
        config.lora.dropout = 0.0  # as in TRL: the reference model has no dropout
    if config.train.steps == 0:  # it only exports
        return
    data, prompts = config.data, source.assets.settings(DEFAULTS_FILE)
    # Left unset where nothing changes, so that a reused config.yaml does not pass for a choice.
    if not data.image_fit and len(family_of(source.spec).image_fits) > 1:
        data.image_fit = training_fit(source)
    if config.train.objective == "distill":
        _set_distill_defaults(config, source)
        prompts = {}  # the teacher's apply
    # An SFT run may teach another task, so only DPO inherits the question.
    for name in ("system", "prompt") if config.train.objective == "dpo" else ("system",):
        if f"data.{name}" in config.defaulted and not getattr(data, name):
            setattr(data, name, prompts.get(name))
    if source.spec.numerics == "meta" and not config.lora.adapter:
        model.numerics = model.numerics or "transformers"  # final/ is exported for transformers


def _set_distill_defaults(config: Config, student: Description) -> None:
    data, teacher = config.data, unresized(config, config.distill.teacher)
    described = describe(config.distill.teacher) if config.distill.teacher else student
    set_inference_defaults(teacher, described)
    # A resumed run already has the prompts that it began with.
    data.prompt, data.system = (
        data.prompt or teacher.data.prompt,
        data.system or teacher.data.system,
    )
    if "data.overlong" in config.defaulted:  # the user cannot shorten the teacher's reply
        data.overlong = "drop"
    for rows in data.sources().values():
        # A folder of images alone is read whole, which would train on its test/ too.
        if not rows.split and Path(rows.path, "train").expanduser().is_dir():
            rows.split = "train"


def is_fine_tune(model: Description) -> bool:
    return DEFAULTS_FILE in model.assets.files or bool(added_fit(model.assets))


def training_fit(model: Description) -> str:
    """A fine-tune's own image fit, or else the best one that its family's processor has."""
    family = family_of(model.spec)
    return family.image_fit(model.assets) if is_fine_tune(model) else next(iter(family.image_fits))


def unresized(config: Config, other: str | None = None) -> Config:
    """A copy for inference on the starting model, or on `other`, as it is stored.

    The data, the mesh, the precision and model.quantize carry over.
    """
    copy = deepcopy(config)
    copy.model, copy.data.image_fit = ModelConfig(quantize=config.model.quantize), None
    copy.lora = LoraConfig(adapter=None if other else config.lora.adapter)
    copy.train.compile, copy.train.micro_batch_size = False, "auto"
    copy.mesh.reshard_after_forward = True
    if other:
        copy.checkpoint.path, copy.data.chat_template = other, None
    return copy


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
