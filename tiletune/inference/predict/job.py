"""A reply to every row, in order and written as it comes."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import xxhash

from tiletune.autotune.device import release_cached_memory
from tiletune.builder.defaults import default_max_new_tokens
from tiletune.builder.preflight import refuse_output_among_data, start_job
from tiletune.config.schema import Config
from tiletune.data.chat.template import today
from tiletune.data.conversation import BadRow
from tiletune.data.dataset import Dataset, open_dataset
from tiletune.data.formats.unanswered import UnansweredReader
from tiletune.data.processor import Processor
from tiletune.display import Display
from tiletune.distributed.collectives import all_gather_objects, all_or_none
from tiletune.distributed.heartbeat import set_stage
from tiletune.distributed.mesh import World
from tiletune.errors import UserError, count
from tiletune.inference.dataloader import RowRunner, warm_up_workers
from tiletune.inference.inputs import input_facts, open_held_out
from tiletune.inference.load import load_for_inference
from tiletune.inference.predict.cascade import Cascade, describe_fallback
from tiletune.inference.predict.output_file import (
    JOURNAL,
    LIMIT,
    MIN_CONFIDENCE,
    PredictionFile,
    RowDigests,
    claim_predictions,
)
from tiletune.inference.predict.questions import Answered, Answerer, Questions
from tiletune.inference.records import Record, image_path, with_results
from tiletune.inference.request import Reply
from tiletune.migrations.predictions_v1 import is_version_1, keep_defaults
from tiletune.migrations.rows_v1 import OldUnansweredReader

_FORMAT_VERSION = 2
_FIRST_PAGES, _MANY_PAGES = 8, 32

Outcomes = dict[int, Reply | BadRow]  # by row


def predict(config: Config, max_new_tokens: int | None, cascade: Cascade | None = None) -> None:
    """Collective. Writes predictions.jsonl to output_dir, or goes on with the one there."""
    output, date = Path(config.output_dir).expanduser(), today()
    refuse_output_among_data(config)
    if is_old := is_version_1(output / JOURNAL):
        if cascade:
            raise UserError(
                f"{output} holds predictions without --fallback. Choose another folder."
            )
        keep_defaults(config)
    with start_job(config) as (world, planned), ExitStack() as stack:
        planned_models = [(config, planned)]
        if cascade:
            planned_models.append(describe_fallback(config, cascade.fallback))
        limit = max_new_tokens or max(default_max_new_tokens(m) for _, m in planned_models)
        display = Display(world.rank == 0)
        warm_up_workers(config, world)
        set_stage("reading the data")
        processor = Processor(planned, config.data, date, for_inference=True)
        if is_old:
            dataset = open_dataset(config.data, processor, OldUnansweredReader)
        else:
            dataset = open_held_out(config, processor, UnansweredReader)
        rows, models = dataset.distinct(), [Answerer.open(own, date) for own, _ in planned_models]
        writer, left = None, list[int]()
        with all_or_none():
            if world.rank == 0:
                stack.enter_context(claim_predictions(output))
                identity = _identity(models, cascade, limit)
                if is_old:
                    del identity["format_version"]
                file = PredictionFile(output, identity, RowDigests(dataset, rows, processor))
                writer = _Writer(config, dataset, rows, file, display)
                left = writer.resume()
        left = all_gather_objects(left)[0]
        done = len(rows) - len(left)
        resumed = {"resumed": f"after {count(done, 'row')}"} if done else {}
        display.facts(input_facts(config, planned, dataset) | resumed)
        with display.bar("row", len(rows), done, transient=True) as advance:
            if left:
                advance(done, "loading the model")
                answer = partial(_answer, dataset, limit, world, display)
                outcomes = (
                    cascade.run(answer, models, left, display.say)
                    if cascade
                    else answer(models[0], left)
                )
                for answered in outcomes:
                    with all_or_none():
                        if writer:
                            writer.take(answered)
                    advance(done := done + len(answered), "answered")
        if writer:
            writer.summarize(limit)


def _first_pages_apart(dataset: Dataset, rows: list[int]) -> list[list[int]]:
    """The engine fills its batch before it decodes, which would delay a long document's start."""
    if len(rows) > _MANY_PAGES and any(image.page for image in dataset[rows[0]].images):
        return [rows[:_FIRST_PAGES], rows[_FIRST_PAGES:]]
    return [rows]


def _answer(
    dataset: Dataset,
    max_new_tokens: int,
    world: World,
    display: Display,
    answerer: Answerer,
    rows: list[int],
) -> Iterator[Answered]:
    """Collective. The model is in memory only until the last row."""
    config = answerer.config
    release_cached_memory(world.device)  # of the model before it, in a cascade
    model = load_for_inference(config, answerer.source, answerer.target.spec, world)
    set_stage("predicting")
    task = Questions(dataset, answerer.processor, max_new_tokens)
    for part in _first_pages_apart(dataset, rows):
        yield from RowRunner.of(task, model, len(part), config, world, display.say).run(part)


def _identity(models: Sequence[Answerer], cascade: Cascade | None, limit: int) -> dict[str, Any]:
    fallback = xxhash.xxh3_64_hexdigest(repr(models[-1].identity).encode())
    return {
        "format_version": _FORMAT_VERSION,
        **models[0].identity,
        "the fallback model (--fallback)": cascade and fallback,
        MIN_CONFIDENCE: cascade and cascade.min_confidence,
        LIMIT: limit,
    }


class _Writer:
    """On rank 0. It puts the outcomes in the order of the rows."""

    def __init__(
        self,
        config: Config,
        dataset: Dataset,
        rows: Sequence[int],
        file: PredictionFile,
        display: Display,
    ) -> None:
        self._config, self._dataset, self._rows = config, dataset, rows
        self._file, self._display = file, display
        self._positions = {row: position for position, row in enumerate(rows)}
        self._waiting: Outcomes = {}
        self._to_redo: set[int] = set()  # until these are answered, the file stays as it is

    def resume(self) -> list[int]:
        """Returns the rows that are left to answer."""
        self._waiting = {self._rows[at]: reply for at, reply in self._file.resume().items()}
        self._to_redo = {*self._rows[self._file.done : self._file.recorded]} - {*self._waiting}
        self.write({})
        return [row for row in self._rows[self._file.done :] if row not in self._waiting]

    def take(self, answered: Answered) -> None:
        self._file.rows.known |= {self._positions[row]: own for row, (_, own) in answered.items()}
        self.write({row: outcome for row, (outcome, _) in answered.items()})

    def write(self, outcomes: Outcomes) -> None:
        self._waiting |= outcomes
        self._to_redo.difference_update(outcomes)
        records, fault = list[Record | None](), None
        for position in () if self._to_redo else range(self._file.done, len(self._rows)):
            outcome = self._waiting.pop(row := self._rows[position], None)
            if isinstance(outcome, Reply):
                records.append(self._record(row, outcome))
            elif outcome and self._config.data.bad_rows == "skip":
                self._display.say(f"Skipped {outcome}")
                records.append(None)
            else:
                fault = outcome
                break
        early = {row: reply for row, reply in outcomes.items() if row in self._waiting}
        self._file.hold({self._positions[r]: o for r, o in early.items() if isinstance(o, Reply)})
        if records:
            self._file.add(records)
        if fault:
            raise UserError(f"{fault}. Repair it, or set data.bad_rows=skip, and run it again.")

    def summarize(self, max_new_tokens: int) -> None:
        file, skipped = self._file, self._file.skipped + self._dataset.skipped
        if file.looped:
            self._display.say(
                f"{file.looped:,} of the replies kept repeating themselves, and were stopped. They "
                'have "looped": true.'
            )
        if cut := file.cut - file.looped:
            self._display.say(
                f"{cut:,} of the replies had not ended after {max_new_tokens:,} tokens, and "
                f'have "cut": true. A higher {LIMIT} answers only those again.'
            )
        if file.by_fallback:
            share = f"{file.by_fallback:,} of the rows ({file.by_fallback / file.written:.0%})"
            self._display.say(f'The fallback answered {share}. They have "fallback": true.')
        left_out = f", and left out {count(skipped, 'bad row')}" if skipped else ""
        self._display.say(f"Answered {count(file.written, 'row')}{left_out}.")

    def _record(self, row: int, reply: Reply) -> Record:
        conversation = self._dataset[row]
        images = [image_path(i, self._file.path.parent) for i in conversation.prompt().images]
        results = {"row": conversation.origin, "images": images, **reply.fields()}
        return with_results(conversation, self._dataset.cells(row), results)
