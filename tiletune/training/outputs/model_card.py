"""An export's model card, which names no local path, and its licence files."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from checkpoint.hub import CARD, Provenance, hub_location
from checkpoint.run_layout import BASE, BEST, VALIDATION
from checkpoint.spec import ModelSpec
from checkpoint.storage.files import settings_bytes
from tiletune.builder.defaults import default_max_new_tokens, saved_prompts
from tiletune.builder.preflight import is_resized
from tiletune.config.schema import PARTS, Config
from tiletune.errors import count, printable
from tiletune.inference.metrics import measures_among
from tiletune.models.registry import family_of
from tiletune.training.checks import trained_parts
from tiletune.training.outputs.metrics import Metrics, read_metrics
from tiletune.training.run import Run

_OURS = "<!-- tiletune writes this card anew with the weights. To keep edits, delete this line. -->"
# An underscore within a word is no emphasis.
_MARKUP = re.compile(r"[\\`*\[\]<|&~$#\n]|(?<![^\W_])_|_(?![^\W_])")


def card_files(
    run: Run, name: str, is_adapter: bool, latest: Metrics | None = None
) -> dict[str, bytes]:
    """The files for the export `name`, but for any that the user has put there already."""
    if run.world.rank:
        return {}
    folder, source = run.folder.path / name, Provenance.of(run.start.base.description.folder)
    if location := hub_base(run):
        source = replace(source, hub_id=location.partition("@")[0])
    files = {
        file: text for file, text in source.licence_files.items() if not (folder / file).exists()
    }
    if name == BEST and latest:
        files[VALIDATION] = settings_bytes({"metric": run.config.validation.metric, **latest})
    if not (folder / CARD).exists() or _OURS.encode() in (folder / CARD).read_bytes():
        latest = latest or next(reversed(read_metrics(run.folder.path)), {})
        files[CARD] = _card(run, name, is_adapter, source, latest).encode()
    return files


def hub_base(run: Run) -> str | None:
    """checkpoint.path as a hub id, even if it was given as a folder in the hub's cache."""
    path = Path(run.start.location)
    return hub_location(path) if path.is_absolute() else run.start.location


def validation_titles(keys: Iterable[str], config: Config) -> dict[str, str]:
    """The title of each validation score, by its key in metrics.jsonl. `keys` are those logged."""
    measures = measures_among([key.removeprefix("val_") for key in keys if key.startswith("val_")])
    titles = {name: title for name, (title, _) in measures.items()}
    titles = {"loss": "loss", **titles, "accuracy": "preference accuracy"}
    against = " against the teacher" if config.train.objective == "distill" else ""
    return {f"val_{name}": f"validation {title}{against}" for name, title in titles.items()}


def step_facts(config: Config) -> str:
    rows = "samples"
    if config.train.objective == "dpo":
        rows = f"pairs, DPO with beta {config.dpo.beta:g}"
        if "lora.dropout" not in config.defaulted and not config.lora.dropout:
            rows += " and no dropout"
    elif config.train.objective == "distill":
        rows = "of the teacher's replies"
    return f"{config.train.batch_size} {rows}, peak learning rate {config.optimizer.lr:g}"


def geometries(before: ModelSpec, after: ModelSpec) -> list[str]:
    """Each model's geometry in words, with the scale factor only if it changes."""
    is_rescaled = before.scale_factor != after.scale_factor
    return [
        spec.geometry_text + (f" at scale factor {spec.scale_factor}" if is_rescaled else "")
        for spec in (before, after)
    ]


def markdown_table(facts: Mapping[str, str]) -> str:
    rows = (f"| {as_text(name)} | {as_text(value)} |" for name, value in facts.items())
    return "\n".join(["| | |\n|---|---|", *rows])


def as_text(value: str) -> str:
    """Markdown that shows `value` as it is, on one line."""
    return _MARKUP.sub(lambda mark: f"&#{ord(mark[0])};", printable(value))


def _card(run: Run, name: str, is_adapter: bool, source: Provenance, latest: Metrics) -> str:
    family = family_of(run.target.spec)
    ancestor = (source.hub_id or family.title).rpartition("/")[2]
    title = f"{ancestor}, fine-tuned at {run.target.spec.resolution}"
    fields: dict[str, Any] = {
        "library_name": "peft" if is_adapter else "transformers",
        "pipeline_tag": "image-text-to-text",
        "tags": [run.target.spec.family, "tiletune", *(["lora"] if is_adapter else [])],
        **source.licence,
    }
    if source.hub_id:
        relation = "adapter" if is_adapter else "finetune"
        fields |= {"base_model": source.hub_id, "base_model_relation": relation}
    parent = as_text(source.hub_id or f"a local {family.title} checkpoint")
    terms = ", ".join(map(as_text, source.licence_files))
    paragraphs = [
        f"# {as_text(title)}",
        f"A fine-tune of {parent}, made with tiletune. The base model's licence applies"
        + (f": see {terms}." if terms else "."),
    ]
    if name == BASE:
        paragraphs.append("This is only the base that the run's adapter loads onto.")
    else:
        titles = validation_titles(latest, run.config)
        scores = {key: s for key in titles if (s := latest.get(key)) is not None}
        figures = {titles[key]: f"{score:.4f}" for key, score in scores.items()}
        paragraphs += [markdown_table(_facts(run, latest) | figures), _usage(run, is_adapter)]
        paragraphs += family.export_notices("hf", run.target.assets)
        if scores and run.config.train.objective != "distill":  # it would pass for accuracy
            fields["model-index"] = [_model_index(run.config, title, scores)]
    header = yaml.safe_dump(fields, sort_keys=False)
    return "\n\n".join([f"---\n{header}---", _OURS, *paragraphs]) + "\n"


def _facts(run: Run, latest: Metrics) -> dict[str, str]:
    config, spec, data = run.config, run.target.spec, run.data
    before, after = geometries(run.start.stored, spec)
    parts = trained_parts(config, spec, run.lora)
    scored = latest.get("val_samples")
    is_partial = data.validation and scored != len(data.validation.order.samples)
    resized = f", resized from {before}" if before != after else ""
    method = "LoRA on " if run.lora else ""
    quantized = ", with the base's linear weights rounded to 4 bits" if run.quantized else ""
    facts = {
        "images": f"up to {after}{resized}",
        "image fit": family_of(spec).image_fit(run.target.assets),
        "runtimes": family_of(spec).runtimes(),
        "trained": method + ", ".join(part for part in PARTS if part in parts) + quantized,
        "schedule": f"{count(int(latest.get('step') or 0), 'step')} of {step_facts(config)}",
        **saved_prompts(run.target),
        "training samples": f"{len(data.training.order.samples):,}",
        "validation": data.validation and data.validation_samples(),
        "the validation loss covers": scored and is_partial and count(int(scored), "sample"),
        "last loss": (loss := latest.get("loss")) and f"{loss:.4f}",
    }
    return {name: str(value) for name, value in facts.items() if value}


def _usage(run: Run, is_adapter: bool) -> str:
    decoding = (
        "The scores are of greedy decoding: send `temperature` 0 to a server, and allow "
        f"{default_max_new_tokens(run.target):,} new tokens."
    )
    if not is_adapter:
        loading = "It loads with `AutoModelForImageTextToText` and `AutoProcessor`."
        if run.quantized:
            loading += " Do not load it in NF4, which would round the fine-tune away."
        return f"{loading} {decoding}"
    if is_resized(run.start.stored, run.target.spec):
        loading = "It was trained on a resized model, and PEFT cannot resize one."
    else:
        quantized = ", loaded in 4 bits" if run.quantized else ""
        loading = (
            f"It loads with `PeftModel.from_pretrained`, onto the model that it was trained on"
            f"{quantized}. Its chat template, image settings and stop tokens are in this folder."
        )
    return (
        f"{loading} `tiletune convert THIS_ADAPTER MERGED --to hf --base BASE_MODEL` makes the "
        "merged model. Serve that one: vLLM and SGLang may leave out the adapters of the encoder "
        f"and the projector. {decoding}"
    )


def _model_index(config: Config, title: str, scores: Mapping[str, float]) -> dict[str, Any]:
    titles = validation_titles(scores, config)
    result = {
        "task": {"type": "image-text-to-text"},
        "dataset": {"name": "The run's validation data", "type": "custom"},
        "metrics": [
            {"name": titles[key], "type": key.removeprefix("val_"), "value": score}
            for key, score in scores.items()
        ],
    }
    return {"name": title, "results": [result]}
