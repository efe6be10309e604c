"""A reply to every row, in order and written as it comes."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import xxhash

from checkpoint.fingerprint import weights_fingerprint
from checkpoint.source import Description, Source
from tiletune.builder.defaults import default_max_new_tokens
from tiletune.builder.preflight import start_job, target_of
from tiletune.builder.weights import open_weights
from tiletune.config.schema import Config
from tiletune.data.chat.template import today
from tiletune.data.conversation import BadRow
from tiletune.data.dataset import Dataset, open_dataset
from tiletune.data.formats.unanswered import UnansweredReader
from tiletune.data.processor import Processor
from tiletune.display import Display
from tiletune.distributed.collectives import all_gather_objects, all_or_none
from tiletune.distributed.heartbeat import set_stage
from tiletune.errors import UserError, count
from tiletune.inference.dataloader import Load, PreparedRow, RowRunner, warm_up_workers
from tiletune.inference.inputs import input_facts, open_held_out
from tiletune.inference.load import load_for_inference
from tiletune.inference.predict.output_file import (
    JOURNAL,
    LIMIT,
    Digests,
    PredictionFile,
    RowDigests,
    claim_predictions,
    row_digests,
)
from tiletune.inference.records import Record, image_path, with_results
from tiletune.inference.request import Reply, Request
from tiletune.migrations.predictions_v1 import is_version_1, keep_defaults
from tiletune.migrations.rows_v1 import OldUnansweredReader
from tiletune.models.registry import family_of

_FORMAT_VERSION = 2
_FIRST_PAGES, _MANY_PAGES = 8, 32

Outcomes = dict[int, Reply | BadRow]  # by row


def predict(config: Config, max_new_tokens: int | None) -> None:
    """Collective. Writes predictions.jsonl to output_dir, or goes on with the one there."""
    output = Path(config.output_dir).expanduser()
    _refuse_output_among_data(config, output)
    if is_old := is_version_1(output / JOURNAL):
        keep_defaults(config)
    with start_job(config) as (world, planned), ExitStack() as stack:
        display, limit = Display(world.rank == 0), max_new_tokens or default_max_new_tokens(planned)
        warm_up_workers(config, world)
        set_stage("reading the data")
        processor = Processor(planned, config.data, today(), for_inference=True)
        if is_old:
            dataset = open_dataset(config.data, processor, OldUnansweredReader)
        else:
            dataset = open_held_out(config, processor, UnansweredReader)
        rows = dataset.distinct()
        source = open_weights(config, merge_adapter=True).source
        target = target_of(source.description, config)
        writer, left = None, list[int]()
        with all_or_none():
            if world.rank == 0:
                stack.enter_context(claim_predictions(output))
                identity = _identity(config, source, target, processor, limit)
                if is_old:
                    del identity["format_version"]
                file = PredictionFile(output, identity, RowDigests(dataset, rows, processor))
                writer = _Writer(config, dataset, rows, file, display)
                left = writer.resume()
        left = all_gather_objects(left)[0]
        done = len(rows) - len(left)
        resumed = {"resumed": f"after {count(done, 'row')}"} if done else {}
        display.facts(input_facts(config, planned, dataset) | resumed)
        if left:
            with display.bar("row", len(rows), done, transient=True) as advance:
                advance(done, "loading the model")
                model = load_for_inference(config, source, target.spec, world)
                set_stage("predicting")
                task = _Questions(dataset, processor, limit)
                runs = (
                    RowRunner.of(task, model, len(part), config, world, display.say).run(part)
                    for part in _first_pages_apart(dataset, left)
                )
                for answered in chain.from_iterable(runs):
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


@dataclass(frozen=True)
class _Questions:
    """The task of `predict`, for RowRunner. Workers also compute the digests for the journal."""

    dataset: Dataset
    processor: Processor
    max_new_tokens: int

    def prepare(self, row: int, load: Load) -> PreparedRow:
        try:
            prompt = load(self.processor.prepare_prompt(self.dataset[row].prompt()))
        except BadRow as error:
            return PreparedRow([], (error, row_digests(self.dataset, row)))
        request = Request((row, 0), prompt, self.max_new_tokens)
        return PreparedRow([request], (None, row_digests(self.dataset, row)))

    def finish(
        self, details: tuple[BadRow | None, Digests], replies: Sequence[Reply]
    ) -> tuple[Reply | BadRow, Digests]:
        error, digests = details
        return error or replies[0], digests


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

    def take(self, answered: Mapping[int, tuple[Reply | BadRow, Digests]]) -> None:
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
        left_out = f", and left out {count(skipped, 'bad row')}" if skipped else ""
        self._display.say(f"Answered {count(file.written, 'row')}{left_out}.")

    def _record(self, row: int, reply: Reply) -> Record:
        conversation = self._dataset[row]
        images = [image_path(i, self._file.path.parent) for i in conversation.prompt().images]
        results = {"row": conversation.origin, "images": images, **reply.fields()}
        return with_results(conversation, self._dataset.cells(row), results)


def _identity(
    config: Config, source: Source, target: Description, processor: Processor, max_new_tokens: int
) -> dict[str, Any]:
    """What a reply depends on, apart from its row. The mesh and the batch size do not count."""

    def digest(value: object) -> str:
        return xxhash.xxh3_64_hexdigest(repr(value).encode())

    spec, family = target.spec, family_of(target.spec)
    rule = family.resize_rule(config.model.resize, source.description.spec)
    return {
        "format_version": _FORMAT_VERSION,
        "the model (checkpoint.path)": weights_fingerprint(source),
        "the chat template": digest(processor.as_trained(target).assets.chat_template()),
        "the model's image normalization": digest((processor.normalization, processor.resample)),
        "the model's set of stop tokens": digest(sorted(processor.stop_tokens)),
        "model.tile_size": spec.vision.tile_size,
        "model.max_tiles": spec.vision.max_tiles,
        **({"model.resize": rule} if rule else {}),
        "model.numerics": spec.numerics,
        "model.quantize": config.model.quantize,
        "data.image_fit": family.image_fit(),
        "data.pdf_dpi": config.data.pdf_dpi,
        LIMIT: max_new_tokens,
    }


def _refuse_output_among_data(config: Config, output: Path) -> None:
    for key, source in config.data.sources().items():
        if output.resolve().is_relative_to(Path(source.path).expanduser().resolve()):
            raise UserError(
                f"output_dir is within {key}.path, where the predictions would be taken for "
                f"data. Choose a folder outside {source.path}."
            )
