"""A run's training and validation samples."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from checkpoint.source import Description
from checkpoint.spec import ModelSpec
from tiletune.batching.order import BatchOrder, Indices, hold_out
from tiletune.batching.rank_batches import Packing, RankBatches
from tiletune.batching.same_images import alike_groups, image_groups, leak_notice
from tiletune.config import Config
from tiletune.data.dataset import Dataset, reopen_dataset
from tiletune.data.processing.processor import Processor
from tiletune.data.rows.readers.by_objective import READERS
from tiletune.errors import UserError
from tiletune.parallel.world import World


@dataclass(frozen=True)
class Split:
    dataset: Dataset
    order: BatchOrder
    processor: Processor

    def rank_batches(self, spec: ModelSpec, packing: Packing, world: World) -> RankBatches:
        place = world.data_rank, world.data_size
        return RankBatches(self.dataset, self.order, self.processor, spec, packing, *place)


@dataclass(frozen=True)
class RunData:
    training: Split
    validation: Split | None
    steps: int


def open_run_data(
    config: Config,
    description: Description,
    date: str,
    previous: Mapping[str, object] | None = None,
) -> RunData:
    """Collective. Checks every row. `previous` is the identity of the run that is resumed."""
    recorded = list((previous or {}).values())
    reader = READERS[config.train.objective]
    processor = Processor(description, config.data, date)
    dataset = reopen_dataset(config.data, processor, recorded, reader)
    samples = np.arange(len(dataset))
    settings, validation = config.validation, None

    def split(rows: Dataset, chosen: Indices, seed: int | None = None) -> Split:
        groups = alike_groups(rows, chosen) if config.data.group_by_image else None
        return Split(rows, BatchOrder(chosen, config.train.batch_size, seed, groups), processor)

    if settings.path:
        keys = replace(config.data, path=settings.path, split=settings.split, mix=[], weight=None)
        try:
            rows = reopen_dataset(keys, processor, recorded, reader)
        except UserError as error:
            message = re.sub(r"\bdata\.(path|split)\b", r"validation.\1", str(error))
            raise UserError(message) from error
        validation = split(rows, np.arange(len(rows)))
    elif settings.fraction:
        row_ids = np.fromiter(map(dataset.row_id, range(len(dataset))), np.int64)
        groups = image_groups(dataset, row_ids) if settings.by == "image" else row_ids
        samples, _ = hold_out(groups, settings.fraction, config.train.seed)
        held_out = np.setdiff1d(np.unique(row_ids, return_index=True)[1], samples)
        if not len(samples):
            raise UserError(
                f"validation.fraction={settings.fraction} leaves no row of {config.data.path} "
                f"to train on. Lower it, or add {settings.by}s."
            )
        validation = split(dataset, held_out)
    training = split(dataset, samples, config.train.seed if config.data.shuffle else None)
    steps = config.train.steps
    if steps is None:
        steps = config.train.epochs * training.order.steps_per_epoch
    return RunData(training, validation, steps)


def overlap_notice(config: Config, data: RunData) -> str | None:
    """Collective. What to tell the user if an image is on both sides."""
    if data.validation is None or config.validation.by == "image":
        return None
    training, held = (
        (side.dataset, side.order.samples) for side in (data.training, data.validation)
    )
    apart = (
        "Remove such rows from one side." if config.validation.path else "Set validation.by=image."
    )
    return leak_notice(training, held, apart)
