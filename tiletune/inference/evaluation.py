"""Loss, exact match and ANLS over a dataset. Each row is scored once, by one data rank."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from rich.table import Table

from checkpoint.ranks.agreement import all_or_none, from_every_rank
from checkpoint.ranks.pulse import begin
from tiletune.config import Config
from tiletune.data.dataset import Dataset, open_dataset
from tiletune.data.processing.chat_template import today
from tiletune.data.processing.processor import Processor
from tiletune.data.processing.sample import Sample
from tiletune.data.rows.conversation import BadRow, Conversation
from tiletune.display import Display
from tiletune.errors import UserError
from tiletune.inference.generation import Sampling, generate
from tiletune.inference.loading import load_for_inference
from tiletune.inference.results import PREDICTIONS, SCORES, claim_output, write_results
from tiletune.inference.scores import anls, exact_match
from tiletune.model.whole import Model
from tiletune.parallel.loss import summed_cross_entropy
from tiletune.parallel.world import World
from tiletune.training.preflight import start_job, target_of
from tiletune.training.weights import open_weights


@dataclass(frozen=True)
class Scores:
    tile_size: int
    samples: int
    skipped: int
    loss: float
    exact_match: float
    anls: float


@dataclass
class _Tally:
    loss: float = 0.0
    tokens: int = 0
    predictions: dict[int, dict[str, Any]] = field(default_factory=dict)


def evaluate(
    config: Config, tile_sizes: Sequence[int] | None, max_new_tokens: int, *, quiet: bool = False
) -> list[Scores]:
    """Collective. Writes predictions.jsonl and scores.json to output_dir."""
    output, date = Path(config.output_dir).expanduser(), today()
    with start_job(config) as (world, planned):
        sizes = tile_sizes or [planned.spec.vision.tile_size]
        for size in sizes:
            planned.spec.resized(size)
        display = Display(speaks=world.rank == 0 and not quiet)
        begin("reading the data")
        dataset = open_dataset(config.data, processor=Processor(planned, config.data, date))
        with all_or_none():
            if world.rank == 0:
                claim_output(output)
        rows = sorted({dataset.row_id(i): i for i in range(len(dataset))}.values())
        source = open_weights(config, merge_adapter=True).source
        scores, predictions = [], []
        for size in sizes:
            target = target_of(source.description, replace(config.model, tile_size=size))
            model = load_for_inference(config, source, target.spec, world)
            scorer = _Scorer(model, Processor(target, config.data, date), config, max_new_tokens)
            begin(f"scoring at {size} px")
            tally = scorer.score_all(dataset, rows, world, display)
            del model, scorer  # before the next one is loaded
            scores.append(_summarize(size, tally, len(rows) + dataset.skipped))
            predictions += [{"tile_size": size, **p} for _, p in sorted(tally.predictions.items())]
            with all_or_none():  # after each size, so that a failure costs only its own
                if world.rank == 0:
                    write_results(output, predictions, list(map(asdict, scores)))
        display.say(_table(scores))
        display.say(f"Wrote {output / PREDICTIONS} and {output / SCORES}")
    return scores


@dataclass(frozen=True)
class _Scorer:
    model: Model
    processor: Processor
    config: Config
    max_new_tokens: int

    def score_all(
        self, dataset: Dataset, rows: list[int], world: World, display: Display
    ) -> _Tally:
        own, size = rows[world.data_rank :: world.data_size], self.config.train.micro_batch_size
        tally = _Tally()
        title = f"tile size {self.model.spec.vision.tile_size}"

        with display.bar(title, len(rows), transient=True) as advance:
            for start in range(0, len(own), size):
                self._score(dataset, own[start : start + size], tally, world.device)
                advance(min((start + size) * world.data_size, len(rows)), "scored")
        # A rank that fails must exit, not wait here: its TP group may be in another collective.
        total = _Tally()
        for part in from_every_rank(tally)[:: world.tp]:
            total.loss += part.loss
            total.tokens += part.tokens
            total.predictions |= part.predictions
        return total

    @torch.no_grad()
    def _score(
        self, dataset: Dataset, rows: list[int], tally: _Tally, device: torch.device
    ) -> None:
        loaded = {row: found for row in rows if (found := self._load(dataset, row))}
        if not loaded:
            return
        conversations, samples, prompts = zip(*loaded.values(), strict=True)
        normalization, stops = self.processor.normalization, self.processor.stop_tokens
        inputs = self.processor.architecture.pack(samples, normalization).to(device)
        tally.loss += float(self.model(inputs, partial(summed_cross_entropy, labels=inputs.labels)))
        tally.tokens += len(inputs.labels)
        replies: dict[int, list[int]] = defaultdict(list)
        sampling = Sampling(self.max_new_tokens)
        for chosen in generate(self.model, prompts, normalization, stops, sampling):
            for index, token in chosen.items():
                replies[index].append(token)
        for index, (row, conversation) in enumerate(zip(loaded, conversations, strict=True)):
            text, answers = self.processor.decode(replies[index]), conversation.answers
            tally.predictions[row] = {
                "row": conversation.origin,
                "prediction": text,
                "answers": answers,
                "exact_match": exact_match(text, answers),
                "anls": anls(text, answers),
            }

    def _load(self, dataset: Dataset, row: int) -> tuple[Conversation, Sample, Sample] | None:
        """The row, whole and as a prompt. None if it is dropped or skipped."""
        try:
            conversation = dataset[row]
            whole = self.processor.prepare(conversation)
            prompt = self.processor.prepare(conversation.prompt(), generation_prompt=True)
            if whole is None or prompt is None:
                return None
            sample = self.processor.load(whole)
            if prompt.images == whole.images:
                return conversation, sample, Sample(prompt.tokens, prompt.supervised, sample.images)
            return conversation, sample, self.processor.load(prompt)
        except BadRow as error:
            if self.config.data.bad_rows == "skip":
                return None
            raise UserError(f"{error}. Repair it, or set data.bad_rows=skip.") from error


def _summarize(tile_size: int, tally: _Tally, rows: int) -> Scores:
    scored = tally.predictions.values()
    if not scored:
        raise UserError("Every row was skipped or too long. See `tiletune check-data`.")
    means = (sum(row[key] for row in scored) / len(scored) for key in ("exact_match", "anls"))
    return Scores(tile_size, len(scored), rows - len(scored), tally.loss / tally.tokens, *means)


def _table(scores: Sequence[Scores]) -> Table:
    table = Table("tile size", "samples", "skipped", "loss", "exact match", "ANLS", box=None)
    for row in scores:
        figures = (f"{row.loss:.4f}", f"{row.exact_match:.1%}", f"{row.anls:.3f}")
        table.add_row(str(row.tile_size), f"{row.samples:,}", f"{row.skipped:,}", *figures)
    return table
