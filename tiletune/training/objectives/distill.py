"""Distillation: a teacher answers the rows before the student is built, and SFT learns that."""

from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from dataclasses import replace
from pathlib import Path
from typing import Self

import numpy as np

from checkpoint.hub import once_per_node
from checkpoint.run_layout import TEACHER_REPLIES
from tiletune.autotune.device import release_cached_memory
from tiletune.builder.defaults import default_max_new_tokens, is_fine_tune, training_fit, unresized
from tiletune.builder.preflight import preflight
from tiletune.config.schema import Config
from tiletune.data.batching.sampler import Indices
from tiletune.data.conversation import BadRow
from tiletune.data.dataset import Dataset
from tiletune.data.processor import Processor
from tiletune.display import Display
from tiletune.distributed.collectives import (
    all_or_none,
    from_rank_zero,
    on_every_rank,
    rank_and_size,
)
from tiletune.distributed.heartbeat import set_stage
from tiletune.distributed.mesh import World, launched_ranks
from tiletune.errors import UserError, count
from tiletune.inference.dataloader import RowRunner
from tiletune.inference.load import load_for_inference, must_be_sharded
from tiletune.inference.predict.questions import Answerer, Questions
from tiletune.models.common.model import Model
from tiletune.training.datasets import RunData, Split
from tiletune.training.objectives.cache_file import Record, append_records
from tiletune.training.objectives.teacher_replies import (
    NO_REPLY,
    DistilledDataset,
    copy_from_neighbours,
    reply_key,
    reply_record,
    start_file,
    stored_offsets,
)

Keys = Mapping[Dataset, Mapping[int, str]]  # the key of each row's reply


class Teacher(Answerer):
    @classmethod
    def of_run(cls, run_config: Config, student: Processor, date: str) -> Self:
        """Collective."""
        config = unresized(run_config, run_config.distill.teacher)
        described = once_per_node(lambda: preflight(config, *launched_ranks()))
        # A model that was not trained on one fit sees the images as the user chose for the student.
        is_chosen = "data.image_fit" not in config.defaulted and not is_fine_tune(described)
        config.data.image_fit = run_config.data.image_fit if is_chosen else training_fit(described)
        teacher = cls.open(config, date)
        # data.max_tokens limits the student. The same images may take more of the teacher's tokens.
        growth = teacher.processor.most_image_tokens / student.most_image_tokens
        data = copy(config.data)
        data.max_tokens = int(data.max_tokens * max(growth, 1))
        return replace(teacher, processor=Processor(teacher.target, data, date, for_inference=True))

    def answer(self, data: RunData, folder: Path, world: World, display: Display) -> RunData:
        """Collective. `data` with the teacher's replies, of which it generates those not stored."""
        needed = {data.training.dataset: _rows_reached(data.training, data.steps)}
        if held_out := data.validation:
            needed.setdefault(held_out.dataset, []).extend(held_out.order.samples.tolist())
        from_rank_zero(lambda: start_file(folder))
        set_stage("reading the images")
        keys = {rows: self._keys(rows, rows.distinct(own), display) for rows, own in needed.items()}
        wanted, most = {key for own in keys.values() for key in own.values()}, self._most_tokens

        def stored() -> dict[str, int]:
            return from_rank_zero(lambda: stored_offsets(folder, wanted, most))

        if missing := wanted - (offsets := stored()).keys():
            copied = from_rank_zero(lambda: copy_from_neighbours(folder, missing, most))
            for name, replies in copied.items():
                display.say(f"Copied the teacher's replies to {count(replies, 'row')} from {name}.")
            if missing := wanted - (offsets := stored()).keys():
                self._generate(_first_with_each(missing, keys), folder, world, display)
                release_cached_memory(world.device)
                offsets = stored()
        set_stage("setting up the student")
        if left_out := sum(
            offsets[key] == NO_REPLY for own in keys.values() for key in own.values()
        ):
            display.say(
                f"Left out {count(left_out, 'row')} to which the teacher finished no reply."
            )
        answered = {}
        for rows, own in keys.items():
            by_row_id = np.full(len(rows), NO_REPLY)
            by_row_id[list(map(rows.row_id, own))] = [offsets[key] for key in own.values()]
            answered[rows] = DistilledDataset(rows, folder.absolute() / TEACHER_REPLIES, by_row_id)
        return _with_datasets(data, answered)

    @property
    def _most_tokens(self) -> int:
        return self.config.data.max_tokens

    def _keys(self, dataset: Dataset, rows: Sequence[int], display: Display) -> dict[int, str]:
        """Collective. The ranks share the reading of the images."""
        rank, ranks = rank_and_size()

        def key_of(row: int) -> str | BadRow:
            try:
                return reply_key(self.identity, dataset[row])
            except BadRow as fault:
                return fault

        parts = on_every_rank(lambda: {row: key_of(row) for row in rows[rank::ranks]})
        found = dict(sorted(pair for part in parts for pair in part.items()))
        for fault in (key for key in found.values() if isinstance(key, BadRow)):
            self._report(fault, display)
        return {row: key for row, key in found.items() if isinstance(key, str)}

    def _generate(self, missing: Keys, folder: Path, world: World, display: Display) -> None:
        spec, total = self.target.spec, sum(map(len, missing.values()))
        display.say(
            f"The teacher answers {count(total, 'row')}, on up to {spec.geometry_text}, with the "
            f"image fit {self.processor.image_fit}."
        )
        with display.bar("teacher", total, transient=True) as advance:
            advance(done := 0, "loading the model")
            sharded = must_be_sharded(self.config, self.source, world)
            model = load_for_inference(self.config, self.source, spec, world, sharded=sharded)
            set_stage("the teacher's replies")
            for dataset, keys in missing.items():
                for records in self._records(model, dataset, keys, world, display):
                    with all_or_none():
                        if world.rank == 0:
                            append_records(folder / TEACHER_REPLIES, records)
                    advance(done := done + len(records), "answered")

    def _records(
        self,
        model: Model,
        dataset: Dataset,
        keys: Mapping[int, str],
        world: World,
        display: Display,
    ) -> Iterator[list[Record]]:
        """The KV cache is sized by the token limit, so only rows that need it get a high one."""
        rows, most = sorted(keys), self._most_tokens
        for limit in sorted({min(default_max_new_tokens(self.target), most), most}):
            task, longer = Questions(dataset, self.processor, limit), []
            runner = RowRunner.of(task, model, len(rows), self.config, world, display.say)
            for outcomes in runner.run(rows):
                records = []
                for row, (reply, _) in outcomes.items():
                    if isinstance(reply, BadRow):
                        self._report(reply, display)
                        records.append(reply_record(keys[row], reply.origin, None, most))
                    elif reply.is_cut and not reply.is_looped and limit < most:
                        longer.append(row)
                    else:
                        records.append(reply_record(keys[row], dataset[row].origin, reply, most))
                yield records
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


def _first_with_each(wanted: set[str], keys: Keys) -> Keys:
    """Rows with the same question and images need only one reply."""
    first, left = dict[Dataset, dict[int, str]](), set(wanted)
    for dataset, own in keys.items():
        for row, key in own.items():
            if key in left:
                left.remove(key)
                first.setdefault(dataset, {})[row] = key
    return first


def _with_datasets(data: RunData, answered: Mapping[Dataset, DistilledDataset]) -> RunData:
    def usable(split: Split, purpose: str) -> Indices:
        if not len(samples := answered[split.dataset].answered(split.order.samples)):
            raise UserError(
                f"The teacher finished no reply to {purpose} on. Its replies are in the run's "
                f"{TEACHER_REPLIES}. Change the prompt or distill.teacher, or raise "
                "data.max_tokens."
            )
        return samples

    # A training row without a reply keeps its place and is dropped at its step, so that the batch
    # order does not depend on how many rows have been answered.
    split, held_out = data.training, data.validation
    training = replace(split, dataset=answered[split.dataset], usable=usable(split, "train"))
    if held_out:
        order = replace(held_out.order, samples=usable(held_out, "validate"), groups=None)
        held_out = replace(held_out, dataset=answered[held_out.dataset], order=order)
    return replace(data, training=training, validation=held_out)
