"""What data.group_by_image would save, from steps that are dealt as a run deals them."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch

from tiletune.autotune.memory import Activations, checkpointing_of
from tiletune.config.schema import Config
from tiletune.data.batching.bin_packing import (
    Capacity,
    RowSamples,
    assign_micro_batches,
    shared_flops,
)
from tiletune.data.batching.sampler import BatchOrder
from tiletune.data.batching.shared_images import alike_groups
from tiletune.data.conversation import BadRow
from tiletune.data.dataset import Dataset
from tiletune.data.processor import Processor, identified
from tiletune.errors import gflop_text

_SAMPLED_ROWS = 1000
_WORTH_A_MENTION = 1.1


def grouping_notice(dataset: Dataset, processor: Processor, config: Config) -> str:
    samples, train = np.arange(len(dataset)), config.train
    groups = alike_groups(dataset, samples)
    if not (repeats := np.count_nonzero(groups != samples)):
        return "No two rows show the same images, so data.group_by_image would save nothing."
    order = BatchOrder(samples, train.batch_size, train.seed if config.data.shuffle else None)
    apart, together = (
        list(_batches(dataset, processor, way)) for way in (order, replace(order, groups=groups))
    )
    size = train.micro_batch_size if isinstance(train.micro_batch_size, int) else train.batch_size
    spec, trains = processor.family.spec, "encoder" in train.trainable
    activations = Activations(config, spec, torch.bfloat16, checkpointing_of(config, spec), trains)
    limit = Capacity(activations.sample_bytes, rows=size) if trains else size
    before, after = (_flops_per_row(batches, processor, limit) for batches in (apart, together))
    least = _flops_per_row(together, processor, train.batch_size)
    notice = (
        f"{repeats:,} of {len(samples):,} rows show an earlier row's images. A row's forward pass "
        f"takes {gflop_text(before / 1e9)} GFLOP, and {gflop_text(after / 1e9)} with "
        "data.group_by_image=true: "
        f"{before / after:.1f}x less."
    )
    if after > _WORTH_A_MENTION * least:
        notice += f" With a larger train.micro_batch_size too, up to {before / least:.1f}x."
    return notice


def _batches(
    dataset: Dataset, processor: Processor, order: BatchOrder
) -> Iterator[list[RowSamples]]:
    for step in range(min(order.steps_per_epoch, -(-_SAMPLED_ROWS // order.batch_size))):
        batch: list[RowSamples] = []
        for index in order.batch(step + 1):
            with suppress(BadRow):
                if sides := processor.prepare_samples(dataset[index]):
                    batch.append(list(map(identified, sides)))
        yield batch


def _flops_per_row(
    batches: list[list[RowSamples]], processor: Processor, limit: int | Capacity
) -> float:
    family = processor.family
    flops = sum(
        shared_flops([side for row in members for side in batch[row]], family)
        for batch in batches
        for [members] in assign_micro_batches(batch, family, 1, limit)
    )
    return max(flops, 1) / max(sum(map(len, batches)), 1)
