"""A reply to every row, in order and written as it comes."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from checkpoint.opening import weights_fingerprint
from checkpoint.ranks.agreement import all_or_none, from_every_rank
from checkpoint.ranks.pulse import begin
from checkpoint.source import Description, Source
from tiletune.config import Config
from tiletune.data.dataset import Dataset, open_dataset
from tiletune.data.processing.chat_template import today
from tiletune.data.processing.processor import Processor
from tiletune.data.rows.conversation import BadRow
from tiletune.data.rows.unanswered import UnansweredReader
from tiletune.display import Display
from tiletune.errors import UserError, count
from tiletune.inference.generation import Reply, cut_notice, greedy_replies
from tiletune.inference.loading import load_for_inference
from tiletune.inference.prediction_file import PredictionFile, open_predictions
from tiletune.inference.row_records import Record, as_line, image_path, record_of, with_results
from tiletune.model.whole import Model
from tiletune.parallel.world import World
from tiletune.training.preflight import start_job, target_of
from tiletune.training.weights import open_weights


def predict(config: Config, max_new_tokens: int) -> None:
    """Collective. Writes predictions.jsonl to output_dir, or goes on with the one there."""
    output = Path(config.output_dir).expanduser()
    _refuse_output_among_data(config, output)
    with start_job(config) as (world, planned), ExitStack() as stack:
        display = Display(speaks=world.rank == 0)
        begin("reading the data")
        processor = Processor(planned, config.data, today())
        dataset = open_dataset(config.data, processor, UnansweredReader)
        rows = dataset.distinct()
        source = open_weights(config, merge_adapter=True).source
        target = target_of(source.description, config.model)
        file = None
        with all_or_none():
            if world.rank == 0:
                file = stack.enter_context(open_predictions(output))
                identity = _identity(config, source, processor.as_trained(target), max_new_tokens)
                file.resume(identity, (_origin_and_digest(dataset, row) for row in rows))
        done = from_every_rank(file.written + file.skipped if file else 0)[0]
        display.facts(_facts(dataset, done))
        cut = 0
        if done < len(rows):
            model = load_for_inference(config, source, target.spec, world)
            begin("predicting")
            job = _Job(config, world, dataset, processor, model, max_new_tokens)
            with display.bar("row", len(rows), done, transient=True) as advance:
                for replies in job.rounds(rows[done:]):
                    with all_or_none():
                        if file:
                            job.write(replies, file, display)
                    cut += sum(isinstance(r, Reply) and r.is_cut for r in replies.values())
                    advance(done := done + len(replies), "answered")
        if cut:
            display.say(cut_notice(cut, max_new_tokens))
        if file:
            skipped = file.skipped + dataset.skipped
            left_out = f", and left out {count(skipped, 'bad row')}" * bool(skipped)
            display.say(f"Answered {count(file.written, 'row')}{left_out}.")


@dataclass(frozen=True)
class _Job:
    config: Config
    world: World
    dataset: Dataset
    processor: Processor
    model: Model
    max_new_tokens: int

    def rounds(self, rows: Sequence[int]) -> Iterator[dict[int, Reply | BadRow]]:
        """Collective. In each, every data rank answers one batch."""
        world = self.world
        size = self.config.train.inference_batch_size * world.data_size
        for start in range(0, len(rows), size):
            batch = rows[start : start + size]
            parts = from_every_rank(self._answer(batch[world.data_rank :: world.data_size]))
            replies = {row: reply for part in parts[:: world.tp] for row, reply in part.items()}
            yield {row: replies[row] for row in batch}

    def write(
        self, replies: dict[int, Reply | BadRow], file: PredictionFile, display: Display
    ) -> None:
        done: list[tuple[str, Record | None]] = []
        for row, reply in replies.items():
            record = None
            if isinstance(reply, Reply):
                conversation = self.dataset[row]
                images = [image_path(i, file.path.parent) for i in conversation.prompt().images]
                own = record_of(conversation, self.dataset.cells(row))
                record = with_results(own, {"images": images, "prediction": reply.text})
            elif self.config.data.bad_rows == "skip":
                display.say(f"Skipped {reply}")
            else:
                file.add(done)
                raise UserError(f"{reply}. Repair it, or set data.bad_rows=skip, and run it again.")
            done.append((_origin_and_digest(self.dataset, row)[1], record))
        file.add(done)

    def _answer(self, rows: Sequence[int]) -> dict[int, Reply | BadRow]:
        processor, prompts, faults = self.processor, {}, {}
        for row in rows:
            try:
                prompts[row] = processor.load(processor.prepare_prompt(self.dataset[row].prompt()))
            except BadRow as error:
                faults[row] = error
        replies = greedy_replies(self.model, [*prompts.values()], processor, self.max_new_tokens)
        return {**dict(zip(prompts, replies, strict=True)), **faults}


def _origin_and_digest(dataset: Dataset, row: int) -> tuple[str, str]:
    try:
        conversation = dataset[row]
    except BadRow as error:
        return error.origin, "bad"
    images = [image.identity for image in conversation.images]
    content = as_line(record_of(conversation, dataset.cells(row)) | {"images": images})
    return conversation.origin, xxhash.xxh3_64_hexdigest(content)


def _identity(
    config: Config, source: Source, target: Description, max_new_tokens: int
) -> dict[str, Any]:
    """What a reply depends on, apart from its row. The mesh and the batch size do not count."""
    template = repr(target.assets.chat_template()).encode()
    return {
        "the model (checkpoint.path)": weights_fingerprint(source),
        "the chat template": xxhash.xxh3_64_hexdigest(template),
        "model.tile_size": target.spec.vision.tile_size,
        "model.max_tiles": target.spec.vision.max_tiles,
        "model.resize": config.model.resize,
        "model.numerics": target.spec.numerics,
        "model.quantize": config.model.quantize,
        "--max-new-tokens": max_new_tokens,
    }


def _facts(dataset: Dataset, done: int) -> dict[str, str]:
    first = dataset[0].prompt().turns[-1].text
    facts = {"data": dataset.summary(), "columns": dataset.columns, "question": f"{first!r:.200}"}
    return facts | ({"resumed": f"after {count(done, 'row')}"} if done else {})


def _refuse_output_among_data(config: Config, output: Path) -> None:
    for key, source in config.data.sources().items():
        if output.resolve().is_relative_to(Path(source.path).expanduser().resolve()):
            raise UserError(
                f"output_dir is within {key}.path, where the predictions would be taken for "
                f"data. Choose a folder outside {source.path}."
            )
