"""Distillation: a teacher answers the rows before the student is built, and SFT learns that."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Self

import numpy as np

from checkpoint.hub import once_per_node
from checkpoint.run_layout import TEACHER_REPLIES
from tiletune.autotune.device import release_cached_memory
from tiletune.builder.defaults import default_max_new_tokens, training_fit, unresized
from tiletune.builder.model import compute_dtype
from tiletune.builder.preflight import preflight
from tiletune.config.schema import Config
from tiletune.data.batching.sampler import Indices
from tiletune.data.conversation import BadRow
from tiletune.data.dataset import Dataset
from tiletune.display import Display
from tiletune.distributed.collectives import all_or_none, from_rank_zero
from tiletune.distributed.heartbeat import set_stage
from tiletune.distributed.mesh import World, launched_ranks
from tiletune.errors import UserError, count
from tiletune.inference.dataloader import RowRunner
from tiletune.inference.load import load_for_inference, must_be_sharded
from tiletune.inference.predict.questions import Answerer, Questions
from tiletune.inference.request import Reply
from tiletune.training.datasets import RunData, Split
from tiletune.training.objectives.cache_file import Record, append_records
from tiletune.training.objectives.teacher_replies import (
    MISSING,
    UNUSABLE,
    DistilledDataset,
    open_replies,
    reply_offsets,
)
from tiletune.training.resume.run_folder import RunFolder

_FORMAT_VERSION = 1


class Teacher(Answerer):
    @classmethod
    def of_run(cls, run_config: Config, date: str) -> Self:
        """Collective."""
        config = unresized(run_config, run_config.distill.teacher)
        described = once_per_node(lambda: preflight(config, *launched_ranks()))
        config.data.image_fit = training_fit(described)
        return cls.open(config, date)

    def answer(self, data: RunData, folder: RunFolder, world: World, display: Display) -> RunData:
        """Collective. `data` with the teacher's replies, of which it generates those not stored."""
        datasets = {"training": data.training.dataset}
        needed = {"training": _rows_reached(data.training, data.steps)}
        if held_out := data.validation:
            name = "training" if held_out.dataset is data.training.dataset else "validation"
            datasets[name] = held_out.dataset
            needed[name] = [*needed.get(name, ()), *held_out.order.samples.tolist()]
        header = {
            "format_version": _FORMAT_VERSION,
            "teacher": self.identity,
            "computed_in": str(compute_dtype(self.config, world.device)),
            "data.max_tokens": self.config.data.max_tokens,
            "datasets": {name: rows.fingerprint for name, rows in datasets.items()},
        }
        set_stage("reading the teacher's replies")
        from_rank_zero(lambda: open_replies(folder.path, header, datasets, bool(folder.previous)))
        offsets = from_rank_zero(lambda: reply_offsets(folder.path, datasets))
        missing = {
            name: [
                i for i in rows.distinct(needed[name]) if offsets[name][rows.row_id(i)] == MISSING
            ]
            for name, rows in datasets.items()
        }
        if any(missing.values()):
            self._generate(datasets, missing, folder, world, display)
            release_cached_memory(world.device)
            offsets = from_rank_zero(lambda: reply_offsets(folder.path, datasets))
        if unusable := sum(int(np.count_nonzero(own == UNUSABLE)) for own in offsets.values()):
            display.say(f"Left out {count(unusable, 'row')} whose reply is empty or never ended.")
        path = folder.path.absolute() / TEACHER_REPLIES
        answered = {
            id(rows): DistilledDataset(rows, path, offsets[n]) for n, rows in datasets.items()
        }
        return _with_datasets(data, answered)

    def _generate(
        self,
        datasets: Mapping[str, Dataset],
        missing: Mapping[str, Sequence[int]],
        folder: RunFolder,
        world: World,
        display: Display,
    ) -> None:
        config, spec, total = self.config, self.target.spec, sum(map(len, missing.values()))
        display.say(
            f"The teacher answers {count(total, 'row')}, on up to "
            f"{count(spec.vision.max_tiles, 'tile')} of {spec.vision.tile_size} px."
        )
        # The KV cache is sized by the limit, so only the replies that need it get a high one.
        most = config.data.max_tokens
        limits = sorted({min(default_max_new_tokens(self.target), most), most})
        with display.bar("teacher", total, transient=True) as advance:
            advance(done := 0, "loading the model")
            sharded = must_be_sharded(config, self.source, world)
            model = load_for_inference(config, self.source, spec, world, sharded=sharded)
            set_stage("the teacher's replies")
            for name, rows in missing.items():
                for limit in limits:
                    task, longer = Questions(datasets[name], self.processor, limit), []
                    runner = RowRunner.of(task, model, len(rows), config, world, display.say)
                    for outcomes in runner.run(rows):
                        records = []
                        for row, (reply, digests) in outcomes.items():
                            if isinstance(reply, BadRow):
                                self._report(reply, display)
                            elif reply.is_cut and not reply.is_looped and limit < most:
                                longer.append(row)
                            else:
                                records.append(_record(name, datasets[name], row, reply, digests))
                        with all_or_none():
                            if world.rank == 0:
                                append_records(folder.path / TEACHER_REPLIES, records)
                        advance(done := done + len(records), "answered")
                    rows = sorted(longer)

    def _report(self, fault: BadRow, display: Display) -> None:
        if self.config.data.bad_rows == "stop":
            raise UserError(
                f"The teacher cannot answer {fault}. Repair it, or set data.bad_rows=skip, and "
                "run the same command again."
            )
        display.say(f"Skipped {fault}")


def _rows_reached(split: Split, steps: int) -> list[int]:
    """A run that is shorter than an epoch needs replies only to the rows that it reaches."""
    order = split.order
    return [
        row for step in range(min(steps, order.steps_per_epoch)) for row in order.batch(step + 1)
    ]


def _record(name: str, rows: Dataset, row: int, reply: Reply, digests: Sequence[str]) -> Record:
    return {
        "row": rows[row].origin,
        "reply": reply.text.strip(),
        "cut": reply.is_cut,
        "confidence": reply.confidence,
        "dataset": name,
        "index": row,
        "row_id": rows.row_id(row),
        "digests": digests,
    }


def _with_datasets(data: RunData, answered: Mapping[int, DistilledDataset]) -> RunData:
    """`answered` is keyed by the id of the dataset that it replaces."""

    def usable(split: Split, purpose: str) -> Indices:
        if not len(samples := answered[id(split.dataset)].answered(split.order.samples)):
            raise UserError(
                f"The teacher finished no reply to {purpose} on. Its replies are in the run's "
                f"{TEACHER_REPLIES}. Change the prompt or distill.teacher, or raise "
                "data.max_tokens."
            )
        return samples

    # A training row without a reply keeps its place and is dropped at its step, so that the batch
    # order does not depend on how many rows have been answered.
    split, held_out = data.training, data.validation
    training = replace(split, dataset=answered[id(split.dataset)], usable=usable(split, "train"))
    if held_out:
        order = replace(held_out.order, samples=usable(held_out, "validate"), groups=None)
        held_out = replace(held_out, dataset=answered[id(held_out.dataset)], order=order)
    return replace(data, training=training, validation=held_out)
