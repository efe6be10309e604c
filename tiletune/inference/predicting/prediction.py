"""A reply to every row, in order and written as it comes."""

from collections import deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from itertools import islice, takewhile
from pathlib import Path
from typing import Any

import xxhash

from checkpoint.opening import weights_fingerprint
from checkpoint.ranks.agreement import all_or_none, from_every_rank
from checkpoint.ranks.pulse import begin
from checkpoint.source import Description, Source
from tiletune.assembly.preflight import start_job, target_of
from tiletune.assembly.starting_weights import open_weights
from tiletune.batching.same_images import linked_by_images, share_out
from tiletune.config import Config
from tiletune.data.dataset import Dataset, open_dataset
from tiletune.data.processing.chat_template import today
from tiletune.data.processing.processor import Processor
from tiletune.data.rows.conversation import BadRow
from tiletune.data.rows.readers.unanswered import UnansweredReader
from tiletune.display import Display
from tiletune.errors import UserError, count
from tiletune.inference.decoding.batch_size import slots_for
from tiletune.inference.decoding.replying import Replier, Reply, Request, cut_notice
from tiletune.inference.loading import load_for_inference
from tiletune.inference.predicting.prediction_file import PredictionFile, open_predictions
from tiletune.inference.row_records import Record, as_line, image_path, record_of, with_results
from tiletune.model.whole import Model
from tiletune.parallel.world import World

# A reply waits in memory for those before it, so a kill can lose up to so many.
_ROWS_SHARING_IMAGES = 4096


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
        """Collective. The rows in order, some at a time, once all before them are answered."""
        world = self.world
        slots = slots_for(self.config, self.model, world.device, self.max_new_tokens)
        replier = Replier(self.model, self.processor, slots, self.max_new_tokens)
        for start in range(0, len(rows), _ROWS_SHARING_IMAGES):
            left = deque(rows[start : start + _ROWS_SHARING_IMAGES])
            own = share_out(linked_by_images(self.dataset, list(left)), world.data_size)
            ready: dict[int, Reply | BadRow] = {}
            with closing(self._answer(own[world.data_rank], replier)) as outcomes:
                while left:
                    # Ranks wait for each other here, so they do not meet after every reply.
                    found = dict(islice(outcomes, slots if world.data_size > 1 else 1))
                    for part in from_every_rank(found)[:: world.tp]:
                        ready |= part
                    in_order = list(takewhile(ready.__contains__, left))
                    if in_order:
                        yield {left.popleft(): ready.pop(row) for row in in_order}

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

    def _answer(
        self, rows: Sequence[int], replier: Replier
    ) -> Generator[tuple[int, Reply | BadRow], None, None]:
        load, faults = self.processor.loader(), deque[tuple[int, BadRow]]()

        def requests() -> Iterator[Request[int]]:
            for row in rows:
                try:
                    yield Request(
                        row, load(self.processor.prepare_prompt(self.dataset[row].prompt()))
                    )
                except BadRow as error:
                    faults.append((row, error))

        for reply in replier.replies(requests()):
            yield reply
            while faults:
                yield faults.popleft()
        yield from faults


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
