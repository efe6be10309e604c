"""A run's training and validation samples."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from checkpoint.source import Description
from checkpoint.spec import ModelSpec
from tiletune.config.schema import Config
from tiletune.data.batching.micro_batches import PackingConfig, RankBatches
from tiletune.data.batching.sampler import BatchOrder, Indices, hold_out
from tiletune.data.batching.shared_images import alike_groups, image_groups, trained_on
from tiletune.data.column_values import column_values
from tiletune.data.dataset import Dataset
from tiletune.data.files.discovery import held_out_split
from tiletune.data.formats.preference import READERS
from tiletune.data.processor import Processor
from tiletune.distributed.mesh import World
from tiletune.errors import UserError, count
from tiletune.migrations.rows_v1 import reopen_dataset


@dataclass(frozen=True)
class Split:
    dataset: Dataset
    order: BatchOrder
    processor: Processor
    usable: Indices | None = None  # the samples that have an answer, if some have none

    @property
    def answered(self) -> Indices:
        return self.order.samples if self.usable is None else self.usable

    def rank_batches(self, spec: ModelSpec, packing: PackingConfig, world: World) -> RankBatches:
        place = world.data_rank, world.data_size
        return RankBatches(self.dataset, self.order, self.processor, spec, packing, *place)


@dataclass(frozen=True)
class RunData:
    training: Split
    validation: Split | None
    steps: int
    # Validation rows that share an image or `column` with training: those left out, and scored.
    left_out: int = 0
    leaked: int = 0
    column: str | None = None  # the column that validation.by names

    def validation_samples(self) -> str:
        assert self.validation
        text = count(len(self.validation.order.samples), "sample")
        if self.left_out:
            shared = f"{self.column} or images" if self.column else "images"
            text += f", without {self.left_out:,} more whose {shared} are trained on"
        if self.leaked:
            text += f", of which {self.leaked:,} show images that are trained on"
        return text


def open_run_data(
    config: Config,
    description: Description,
    date: str,
    previous: Mapping[str, object] | None = None,
) -> RunData:
    """Collective. Checks every row. `previous` is the identity of the run that is resumed."""
    recorded = list(previous.values()) if previous and config.is_version_1 else []
    reader = READERS[config.train.objective]
    processor = Processor(description, config.data, date)
    if config.train.steps != 0:
        processor.check_endings()
    dataset = reopen_dataset(config.data, processor, recorded, reader)
    samples = np.arange(len(dataset))
    settings, validation, column = config.validation, None, config.validation.column

    def values_of(rows: Dataset) -> dict[int, str]:
        return column_values(rows, range(len(rows)), column, "validation.by") if column else {}

    def split(rows: Dataset, chosen: Indices, seed: int | None = None) -> Split:
        groups = alike_groups(rows, chosen) if config.data.group_by_image else None
        return Split(rows, BatchOrder(chosen, config.train.batch_size, seed, groups), processor)

    # In version 1, validation.split alone had no effect, and a folder gave its training split.
    path = settings.path or (config.data.path if settings.split and not config.is_version_1 else "")
    if path and settings.fraction:
        raise UserError("Give validation.split or validation.fraction, not both.")
    left_out = 0
    if path:
        keys = replace(config.data, path=path, split=settings.split, mix=[], weight=None)
        keys.has_version_1_files = config.data.has_version_1_files
        try:
            if not (keys.split or config.is_version_1):
                keys.split = held_out_split("data", keys, ("validation", "test"))
            rows = reopen_dataset(keys, processor, recorded, reader)
        except UserError as error:
            message = re.sub(r"\bdata\.(path|split)\b", r"validation.\1", str(error))
            raise UserError(message) from error
        held_out = np.arange(len(rows))
        if settings.by != "row":
            held_out = np.setdiff1d(held_out, trained_on((dataset, samples), (rows, held_out)))
        if column:
            trained = set(values_of(dataset).values())
            seen = [row for row, value in values_of(rows).items() if value in trained]
            held_out = np.setdiff1d(held_out, seen)
        if not len(held_out):
            shared = f"an image or a {column}" if column else "an image"
            raise UserError(
                f"Every row of {path} shows {shared} that is trained on, so none is left to "
                "validate on. Give other rows, or set validation.by=row to score them anyway."
            )
        validation, left_out = split(rows, held_out), len(rows) - len(held_out)
    elif settings.fraction:
        row_ids = np.fromiter(map(dataset.row_id, range(len(dataset))), np.int64)
        groups = row_ids
        if settings.by != "row":
            groups = image_groups(dataset, row_ids, values_of(dataset))
        samples, _ = hold_out(groups, settings.fraction, config.train.seed)
        held_out = np.setdiff1d(np.unique(row_ids, return_index=True)[1], samples)
        if not len(samples):
            more = f"rows with another {column} and other images" if column else f"{settings.by}s"
            raise UserError(
                f"validation.fraction={settings.fraction} leaves no row of {config.data.path} "
                f"to train on. Lower it, or add {more}."
            )
        validation = split(dataset, held_out)
    training = split(dataset, samples, config.train.seed if config.data.shuffle else None)
    steps = config.train.steps
    if steps is None:
        steps = config.train.epochs * training.order.steps_per_epoch
    leaked = 0
    if validation and settings.by == "row":
        leaked = len(trained_on((dataset, samples), (validation.dataset, validation.order.samples)))
    return RunData(training, validation, steps, left_out, leaked, column)
