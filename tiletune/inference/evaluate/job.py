"""Evaluates a model at one resolution or several, or replies that were made elsewhere."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from checkpoint.hub import once_per_node
from checkpoint.source import Description
from checkpoint.spec import ModelSpec, Resolution
from tiletune.builder.defaults import set_inference_defaults, unresized
from tiletune.builder.preflight import describe_source, start_job, target_of
from tiletune.builder.weights import model_name, open_weights
from tiletune.config.schema import Config
from tiletune.data.chat.template import today
from tiletune.data.formats.preference import READERS
from tiletune.data.formats.reader import RowReader
from tiletune.data.processor import Processor
from tiletune.display import Display
from tiletune.distributed.heartbeat import set_stage
from tiletune.distributed.mesh import launched_ranks
from tiletune.errors import UserError
from tiletune.inference.custom_metric import CustomMetric
from tiletune.inference.dataloader import warm_up_workers
from tiletune.inference.evaluate.matching import common_question, match_predictions, read_lines
from tiletune.inference.evaluate.results import OVERRIDDEN, Scores
from tiletune.inference.evaluate.scorer import Scorer, Turns
from tiletune.inference.evaluate.summary import Summary
from tiletune.inference.inputs import input_facts, open_held_out
from tiletune.inference.load import load_for_inference
from tiletune.inference.records import PREDICTIONS
from tiletune.models.registry import family_of


def evaluate(
    config: Config,
    tile_sizes: Sequence[int] | None,
    max_new_tokens: int | None,
    *,
    max_pixels: Sequence[int] | None = None,
    turns: Turns = "last",
    group_by: str | None = None,
    metric: CustomMetric | None = None,
    quiet: bool = False,
) -> list[Scores]:
    """Collective. Writes predictions.jsonl, scores.json and report.html to output_dir."""
    date = today()
    with start_job(config) as (world, planned):
        asked = [Resolution(tile_size=size) for size in tile_sizes or ()]
        asked += (Resolution(max_pixels=size) for size in max_pixels or ())
        sizes = list(dict.fromkeys(asked or [planned.spec.resolution]))
        for size in sizes:
            planned.spec.resized(size.tile_size, max_pixels=size.max_pixels)
        display = Display(speaks=world.rank == 0 and not quiet)
        warm_up_workers(config, world)
        set_stage("reading the data")
        processor = Processor(planned, config.data, date, for_inference=True)
        dataset = open_held_out(config, processor, _reader(config))
        rows, summary = dataset.distinct(), Summary(config, dataset, group_by, metric)
        display.facts(input_facts(config, planned, dataset))
        source = open_weights(config, merge_adapter=True).source
        unchanged = once_per_node(lambda: describe_source(unresized(config)))
        stored = _model_settings(config, unchanged.spec, unchanged)
        for size in sizes:
            sized = replace(config, model=replace(config.model, **size._asdict()))
            target = target_of(source.description, sized)
            processor = Processor(target, config.data, date, for_inference=True)
            scorer = Scorer(dataset, processor, config, max_new_tokens, turns)
            with display.bar(f"{size.title} {size.value}", len(rows), transient=True) as advance:
                advance(0, "loading the model")
                model = load_for_inference(config, source, target.spec, world)
                set_stage(f"scoring at {size}")
                tally = scorer.score_all(model, rows, world, display, advance)
            del model  # before the next one is loaded
            if not tally.tokens:
                raise UserError(
                    f"At {size}, every row was skipped or is too long. Raise "
                    "data.max_tokens, lower the resolution, or see `tiletune check-data`."
                )
            settings = _model_settings(config, source.description.spec, target)
            image_keys = (*target.spec.geometry, "model.scale_factor", "data.image_fit")
            settings[OVERRIDDEN] = ", ".join(k for k in image_keys if settings[k] != stored[k])
            settings |= {"--turns": turns, "--max-new-tokens": max_new_tokens}
            summary.add(tally, settings, processor)
        summary.show(display)
    return summary.scores


def evaluate_predictions(
    config: Config,
    path: Path,
    *,
    turns: Turns = "last",
    group_by: str | None = None,
    metric: CustomMetric | None = None,
) -> list[Scores]:
    """As `evaluate`, for the replies in `path`. It runs in one process, and loads no weights."""
    path = path.expanduser()
    if launched_ranks()[0] > 1:
        raise UserError("--predictions runs no model. Start it as one process, without torchrun.")
    if path.resolve() == Path(config.output_dir, PREDICTIONS).expanduser().resolve():
        raise UserError(f"eval would replace {path}, which it reads. Choose another output_dir.")
    lines = list(read_lines(path))
    if config.checkpoint.path:  # for the prompts and the columns that it was trained with
        set_inference_defaults(config, describe_source(config))
    if (question := common_question(lines)) != config.data.caption_prompt:
        config.data.prompt = config.data.prompt or question  # for rows that have none
    dataset = open_held_out(config, None, _reader(config))
    tally = match_predictions(path, lines, config, dataset, turns)
    summary = Summary(config, dataset, group_by, metric)
    summary.add(tally, {"model": str(path), "--predictions": str(path), "--turns": turns})
    summary.show(Display(speaks=True))
    return summary.scores


def _reader(config: Config) -> type[RowReader]:
    """A distilled model is scored against answers too, like any other."""
    return READERS["dpo" if config.train.objective == "dpo" else "sft"]


def _model_settings(config: Config, old: ModelSpec, target: Description) -> dict[str, Any]:
    """`tiletune compare` shows those that differ between evaluations."""
    spec = target.spec
    return {
        "model": model_name(config),
        "checkpoint.path": config.checkpoint.path,
        "lora.adapter": config.lora.adapter,
        "data.prompt": config.data.prompt,
        "data.system": config.data.system,
        "data.chat_template": config.data.chat_template,
        **spec.geometry,
        "model.scale_factor": spec.scale_factor,
        "data.image_fit": family_of(spec).image_fit(target.assets),
        "model.resize": family_of(spec).resize_rule(config.model.resize, old),
        "model.numerics": spec.numerics,
        "model.quantize": config.model.quantize,
        "train.precision": config.train.precision,
    }
