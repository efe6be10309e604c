"""Loss, exact match and ANLS over a dataset, at one tile size or several."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from checkpoint.run_layout import RECORD
from checkpoint.spec import ModelSpec
from tiletune.builder.defaults import run_behind
from tiletune.builder.preflight import start_job, target_of
from tiletune.builder.weights import model_name, open_weights
from tiletune.config.schema import Config
from tiletune.data.chat.template import today
from tiletune.data.conversation import RowProblem
from tiletune.data.dataset import Dataset
from tiletune.data.formats.cells import as_json
from tiletune.data.formats.preference import READERS
from tiletune.data.processor import Processor
from tiletune.display import Display
from tiletune.distributed.collectives import all_or_none
from tiletune.distributed.heartbeat import set_stage
from tiletune.errors import UserError
from tiletune.inference.dataloader import warm_up_workers
from tiletune.inference.evaluate.report import Page
from tiletune.inference.evaluate.results import (
    Scores,
    claim_output,
    score_notices,
    score_tables,
    write_results,
)
from tiletune.inference.evaluate.scorer import Scorer, Tally, Turns, up_to_turn
from tiletune.inference.inputs import gflop_per_image, input_facts, open_held_out, trained_among
from tiletune.inference.load import load_for_inference
from tiletune.inference.metrics import mean_scores
from tiletune.inference.records import Record, image_path, record_of, with_results
from tiletune.migrations.run_v1 import read_record
from tiletune.models.registry import family_of

_OF_JSON = ("json_valid", "fields")  # results that only some replies have
_PRINTED_ROWS = 40  # of a table. The report has all


def evaluate(
    config: Config,
    tile_sizes: Sequence[int] | None,
    max_new_tokens: int | None,
    *,
    turns: Turns = "last",
    group_by: str | None = None,
    quiet: bool = False,
) -> list[Scores]:
    """Collective. Writes predictions.jsonl, scores.json and report.html to output_dir."""
    output, date = Path(config.output_dir).expanduser(), today()
    with start_job(config) as (world, planned):
        sizes = list(dict.fromkeys(tile_sizes or [planned.spec.vision.tile_size]))
        for size in sizes:
            planned.spec.resized(size)
        display = Display(speaks=world.rank == 0 and not quiet)
        warm_up_workers(config, world)
        set_stage("reading the data")
        reader = READERS[config.train.objective]
        processor = Processor(planned, config.data, date, for_inference=True)
        dataset = open_held_out(config, processor, reader)
        rows, run = dataset.distinct(), run_behind(config)
        with all_or_none():
            groups = _groups(dataset, rows, group_by) if group_by else {}
            if world.rank == 0:
                _refuse_other_run(output, run)
                claim_output(output)
        display.facts(input_facts(config, planned, dataset))
        source = open_weights(config, merge_adapter=True).source
        scores: list[Scores] = []
        predictions: list[Record] = []
        page, answers_past_limit = Page(), 0
        for size in sizes:
            sized = replace(config, model=replace(config.model, tile_size=size))
            target = target_of(source.description, sized)
            processor = Processor(target, config.data, date, for_inference=True)
            scorer = Scorer(dataset, processor, config, max_new_tokens, turns)
            with display.bar(f"tile size {size}", len(rows), transient=True) as advance:
                advance(0, "loading the model")
                model = load_for_inference(config, source, target.spec, world)
                set_stage(f"scoring at {size} px")
                tally = scorer.score_all(model, rows, world, display, advance)
            del model  # before the next one is loaded
            settings = _settings(config, source.description.spec, target.spec, dataset)
            settings |= {"--turns": turns, "--max-new-tokens": max_new_tokens}
            cost = gflop_per_image(dataset, rows, processor)
            scores.append(_summarize(tally, dataset, run, groups, cost, settings))
            answers_past_limit += tally.answers_past_limit
            tables = score_tables(scores, group_by)
            notices = score_notices(scores, answers_past_limit)
            set_stage("writing the report")
            with all_or_none():  # after each size, so that a failure costs only its own
                if world.rank == 0:
                    records = _records(size, tally, dataset, output)
                    predictions += records
                    page.add(records, [groups.get(row) for row, _ in tally.replies])
                    report = page.html(settings, tables, notices, group_by)
                    write_results(output, predictions, scores, report)
        for header, cells in tables:
            display.table(header, cells[:_PRINTED_ROWS])
            display.say(
                f" and {len(cells) - _PRINTED_ROWS:,} more\n" * (len(cells) > _PRINTED_ROWS)
            )
        for notice in notices:
            display.say(notice)
    return scores


def _refuse_other_run(output: Path, run: Path | None) -> None:
    if (output / RECORD).exists() and output.resolve() != run:
        raise UserError(
            f"output_dir is the run {output}, and checkpoint.path is not its model. To score the "
            f"run, give checkpoint.path={output}. For the other model, choose another output_dir."
        )


def _trained_on(tally: Tally, dataset: Dataset, run: Path) -> int:
    """How many of the scored rows."""
    trained = trained_among(run, chain.from_iterable(tally.images.values()))
    # For rows of text alone, and for runs that recorded no images.
    is_same = (read_record(run) or {}).get("identity", {}).get("dataset") == dataset.fingerprint
    return sum(
        not trained.isdisjoint(images) if images and trained else is_same
        for images in tally.images.values()
    )


def _groups(dataset: Dataset, rows: Sequence[int], column: str) -> dict[int, str]:
    groups, seen = {}, dict[str, None]()
    for row in rows:
        cells = cells if isinstance(cells := dataset.cells(row), dict) else {}
        seen |= dict.fromkeys(cells)
        cell = cells.get(column)
        try:
            groups[row] = "(none)" if cell in (None, "") else _cell_text(cell)
        except RowProblem:
            raise UserError(f"--group-by {column}: that column holds no text.") from None
    if column not in seen:
        raise UserError(f"--group-by {column}: no row has it. Use one of: {', '.join(seen):.400}.")
    return groups


def _cell_text(cell: Any) -> str:
    return str(cell) if isinstance(cell, str) else as_json(cell)


def _settings(config: Config, old: ModelSpec, spec: ModelSpec, dataset: Dataset) -> dict[str, Any]:
    """What `tiletune compare` tells evaluations apart by."""
    return {
        "model": model_name(config),
        "checkpoint.path": config.checkpoint.path,
        "lora.adapter": config.lora.adapter,
        "data.path": config.data.path,
        "data.split": config.data.split,
        "data.prompt": config.data.prompt,
        "data.system": config.data.system,
        "data.chat_template": config.data.chat_template,
        "model.tile_size": spec.vision.tile_size,
        "model.max_tiles": spec.vision.max_tiles,
        "data.image_fit": family_of(spec).image_fit(),
        "model.resize": family_of(spec).resize_rule(config.model.resize, old),
        "model.numerics": spec.numerics,
        "model.quantize": config.model.quantize,
        "train.precision": config.train.precision,
        "fingerprint": dataset.fingerprint,
    }


def _summarize(
    tally: Tally,
    dataset: Dataset,
    run: Path | None,
    groups: dict[int, str],
    cost: float | None,
    settings: dict[str, Any],
) -> Scores:
    if not tally.tokens:
        raise UserError(
            f"At {settings['model.tile_size']} px, every row was skipped or is too long. Raise "
            "data.max_tokens, or see `tiletune check-data`."
        )
    by_group = defaultdict(list)
    for (row, _), reply in tally.replies.items() if groups else ():
        by_group[groups[row]].append(reply)
    scored = len({row for row, _ in tally.replies})
    return Scores(
        tile_size=settings["model.tile_size"],
        samples=scored,
        skipped=len(dataset.distinct()) + dataset.skipped - scored,
        loss=tally.loss / tally.tokens,
        replies=len(tally.replies),
        turns_left_out=tally.turns_left_out,
        cut_replies=sum(reply["cut"] for reply in tally.replies.values()),
        too_long=tally.too_long,
        trained_on=_trained_on(tally, dataset, run) if run else None,
        gflop_per_image=cost,
        settings=settings,
        groups={g: {"replies": len(own), **mean_scores(own)} for g, own in by_group.items()}
        or None,
        **mean_scores(list(tally.replies.values())),
    )


def _records(tile_size: int, tally: Tally, dataset: Dataset, output: Path) -> list[Record]:
    records = []
    for (row, turn), reply in tally.replies.items():
        conversation = up_to_turn(dataset[row], turn)
        results = {
            "tile_size": tile_size,
            "row": conversation.origin,
            "turn": sum(earlier.role == "assistant" for earlier in conversation.turns),
            "images": [image_path(image, output) for image in conversation.prompt().images],
            **reply,
        }
        record = with_results(record_of(conversation, dataset.cells(row)), results, _OF_JSON)
        records.append({"tile_size": tile_size, "row": conversation.origin} | record)
    return records
