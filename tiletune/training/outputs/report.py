"""A run's opening summary, its README.md and its loss plot."""

import json
from importlib.util import find_spec
from itertools import groupby
from math import prod
from pathlib import Path

from checkpoint.run_layout import COST, PLOT
from checkpoint.storage.durable import write_whole
from tiletune.builder.model import ShardedModel
from tiletune.builder.weights import model_name
from tiletune.config.schema import Config
from tiletune.distributed.collectives import all_or_none
from tiletune.distributed.heartbeat import set_stage
from tiletune.inference.inputs import crop_facts, gflop_per_image
from tiletune.models.registry import family_of, tensor_shapes
from tiletune.training.outputs.export import needs_own_base
from tiletune.training.outputs.metrics import Metrics, read_metrics
from tiletune.training.outputs.model_card import (
    as_text,
    geometries,
    hub_base,
    markdown_table,
    step_facts,
    validation_titles,
)
from tiletune.training.run import Run

_PRIVATE_KEYS = (
    "path",
    "image_root",
    "adapter",
    "chat_template",
    "mix",
    "prompt",
    "system",
    "teacher",
)


def summary(run: Run, model: ShardedModel) -> dict[str, str]:
    config, world, spec = run.config, run.world, run.target.spec
    before, after = geometries(run.start.stored, spec)
    replicate, shard, tp = world.mesh.shape
    trained = sum(weight.numel() for weight in model.trainable.values())
    total = sum(map(prod, tensor_shapes(spec).values()))
    what = ", ".join(config.train.trainable)
    if run.lora:
        tables = " and the tables" if run.lora.train_tables else ""
        what = f"LoRA on {len(run.lora.layers)} layers{tables}"
        total += sum(model.weights[name].numel() for name in run.lora.factors)
    precision = str(model.compute_dtype).removeprefix("torch.")
    if run.quantized:
        precision += f", {len(run.quantized)} layers in 4 bits"
    facts = {
        "checkpoint": f"{model_name(config)} ({run.target.format}, {spec.numerics} numerics)",
        "runtimes": family_of(spec).runtimes(),
        "geometry": after if before == after else f"{before} -> {after}",
        "mesh": f"replicate {replicate} x FSDP {shard} x TP {tp} on {world.device.type}, "
        + precision,
        "trainable": f"{trained:,} of {total:,} parameters ({what})",
        "data": run.data.training.dataset.summary(),
        "columns": run.data.training.dataset.columns,
        "schedule": f"{run.data.steps:,} steps of {step_facts(config)}",
    }
    facts["output"] = f"{run.folder.path} ({'continued' if run.folder.previous else 'a new run'})"
    if config.data.system:
        facts["system prompt"] = f"{config.data.system!r:.200}"
    if run.data.validation:
        facts["validation"] = run.data.validation_samples()
        if (rows := run.data.validation.dataset) is not run.data.training.dataset:
            facts["validation data"] = rows.summary()
    return facts | crop_facts(run.target)


def write_report(run: Run, model: ShardedModel) -> None:
    """Collective."""
    set_stage("writing the report")
    folder = run.folder.path
    with all_or_none():
        if run.world.rank == 0:
            history = read_metrics(folder)
            if history and find_spec("matplotlib"):
                plot_loss(history, folder / PLOT)
            write_whole(folder / "README.md", _model_card(run, model, history))
            split = run.data.validation or run.data.training
            cost = gflop_per_image(split.dataset, split.order.samples.tolist(), split.processor)
            write_whole(folder / COST, json.dumps({"gflop_per_image": cost}))
            for line in _losses_of_data(history, run.config):
                run.display.say(line)


def plot_loss(history: list[Metrics], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.5), layout="constrained")
    axes = figure.subplots()
    for key, label, marker in (("loss", "training", ""), ("val_loss", "validation", "o")):
        if points := [(row["step"], row[key]) for row in history if row.get(key) is not None]:
            axes.plot(*zip(*points, strict=True), label=label, marker=marker)
            axes.legend()
    axes.set(xlabel="step", ylabel="loss")
    axes.grid(alpha=0.3)
    figure.savefig(path, dpi=120)


def _losses_of_data(history: list[Metrics], config: Config) -> list[str]:
    unanswered = ", or for an unfinished reply" if config.train.objective == "distill" else ""
    meanings = {
        "cut": "Samples cut to data.max_tokens",
        "dropped": f"Samples dropped for exceeding data.max_tokens{unanswered}",
        "bad_rows": "Bad rows skipped during training",
        "skipped": "Steps skipped for a non-finite loss or gradient",
    }
    totals = {key: sum(row.get(key) or 0 for row in history) for key in meanings}
    return [f"{meanings[key]}: {total:,}." for key, total in totals.items() if total]


def _model_card(run: Run, model: ShardedModel, history: list[Metrics]) -> str:
    facts = summary(run, model)
    # This file may be uploaded with the rest, so it names no local path.
    parent = (hub_base(run) or "a local checkpoint").partition("@")[0]
    facts["checkpoint"] = facts["checkpoint"].replace(model_name(run.config), parent)
    for private in ("output", "columns", "system prompt"):
        facts.pop(private, None)
    titles = validation_titles((key for row in history for key in row), run.config)
    for key, name in {"loss": "loss", **titles}.items():
        if values := [row[key] for row in history if row.get(key) is not None]:
            facts[f"last {name}"] = f"{values[-1]:.4f}"
    for step, changes in groupby(run.folder.history.changes, lambda change: change.after_step):
        facts[f"changed after step {step}"] = "; ".join(
            change.key if change.key.endswith(_PRIVATE_KEYS) else str(change) for change in changes
        )
    loading = "`final/` loads with `AutoModelForImageTextToText` and `AutoProcessor`."
    lines = [
        "---\nlibrary_name: transformers\npipeline_tag: image-text-to-text",
        f"tags: [{run.target.spec.family}, tiletune]\n---\n",
        f"# {as_text(run.folder.path.resolve().name)}\n",
        f"A fine-tune of a model of the {family_of(run.target.spec).title} family, made with "
        "tiletune. The base model's licence applies.\n",
        markdown_table(facts),
        f"\n{loading}" if run.config.lora.merge else "\n",
        "`config.yaml` has every setting, and `metrics.jsonl` every step.",
        *_losses_of_data(history, run.config),
    ]
    if run.lora:
        base = "`base/`" if needs_own_base(run) else as_text(parent)
        lines.append(f"`adapter/` loads with PEFT onto {base}, and onto no other model.")
    if (run.folder.path / PLOT).exists():
        lines.append("\n![Loss per step](loss.png)")
    return "\n".join(lines) + "\n"
