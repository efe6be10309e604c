"""One rank's part of each step, as packed and padded micro-batches that workers prefetch."""

import zlib
from collections import Counter
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Self

import torch

from checkpoint.spec import ModelSpec
from tiletune.data.batching.bin_packing import Capacity, RowSamples, assign_micro_batches
from tiletune.data.batching.sampler import BatchOrder
from tiletune.data.batching.shared_images import ImageHeaders, RowImages, gather_image_headers
from tiletune.data.conversation import BadRow
from tiletune.data.dataset import Dataset
from tiletune.data.processor import Processor, identified
from tiletune.data.sample import Canvas, Normalization, Sample, distinct_images
from tiletune.data.workers import PREFETCH_FACTOR, in_workers
from tiletune.models.common.padding import Padding
from tiletune.models.common.sample_packing import PackedBatch, map_tensors
from tiletune.models.registry import family_of

# What RankBatch.counts holds. Summed over the data ranks, each describes the whole step.
COUNTS = (
    "samples",
    "tokens",
    "supervised_tokens",
    "tiles",
    "encoded_tiles",
    "cut",
    "dropped",
    "bad_rows",
)


@dataclass(frozen=True)
class MicroBatch:
    batch: PackedBatch
    rows: Sequence[int]  # dataset indices. Empty in a dummy batch that keeps FSDP in lockstep
    answer_tokens: Sequence[int]  # each sample's number of labels
    canvases: Sequence[Canvas]  # of the images that it encodes, without the padding
    tokens: int  # without the padding
    # Mean supervised tokens per row over the global batch. Of a pair, the chosen side counts.
    mean_answer_tokens: float = 1.0


@dataclass
class RankBatch:
    micro_batches: list[MicroBatch] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)
    problems: list[str] = field(default_factory=list)  # one message per bad row
    image_contents: set[int] = field(default_factory=set)  # image digests of the global batch
    batch_digest: int = 0  # equal on all ranks, if they found the same samples in the batch

    def add_problem(self, error: BadRow) -> None:
        self.problems.append(str(error))
        self.counts["bad_rows"] += 1

    def pin_memory(self) -> Self:
        pinned = map_tensors(tuple(self.micro_batches), torch.Tensor.pin_memory)
        return replace(self, micro_batches=list(pinned))


@dataclass(frozen=True)
class PackingConfig:
    """How a step's rows become micro-batches."""

    limit: int | Capacity
    in_lockstep: bool  # FSDP needs all ranks to run the same modules, as many times
    # Padding one size may add this fraction of max(the micro-batch's FLOPs, typical_flops).
    padding_fraction: float
    typical_flops: float = 0


def pack_micro_batch(
    rows: Mapping[int, Sequence[Sample]],
    spec: ModelSpec,
    normalization: Normalization,
    packing: PackingConfig,
    *,
    encoder_runs: bool,
) -> MicroBatch:
    """Collate rows, keyed by dataset index. With no rows, the result is a dummy micro-batch."""
    # Text-only rows go last, where cross-attention skips them.
    rows = dict(sorted(rows.items(), key=lambda row: not row[1][0].images))
    dummy = Sample(tokens=[0, 0, 0], supervised=[False] * 3, images=[])
    samples = [sample for sides in rows.values() for sample in sides] or [dummy]
    family = family_of(spec)
    canvases = [image.canvas for image in distinct_images(samples)[0]]
    lengths = [len(sample.tokens) for sample in samples]
    flops = family.forward_flops(0, canvases)
    flops += sum(family.forward_flops(length, ()) for length in lengths)
    padding = Padding(packing.padding_fraction * max(flops, packing.typical_flops), spec.text)
    batch = family.pack(samples, normalization, encoder_runs, padding)
    answer_tokens = [sum(sample.supervised[1:]) for sample in samples]
    return MicroBatch(batch, list(rows), answer_tokens, canvases, sum(lengths))


@dataclass(frozen=True)
class RankBatches:
    """One data rank's batches, indexed by step or by (step, image headers).

    Every rank tokenizes the global batch, and so knows without a collective which rank takes which
    row and whether any has an image. It decodes only its own images.
    """

    dataset: Dataset
    order: BatchOrder
    processor: Processor
    spec: ModelSpec
    packing: PackingConfig
    rank: int
    ranks: int

    def __getitem__(self, key: int | tuple[int, ImageHeaders]) -> RankBatch:
        step, headers = key if isinstance(key, tuple) else (key, {})
        result, packing, processor = RankBatch(), self.packing, self.processor
        batch = self._prepare(step, headers, result)
        if self.rank:  # rank 0 counts what concerns the whole batch
            result.counts.clear()
        indices, rows = list(batch), list(batch.values())
        seen = [(len(side.tokens), side.canvases, side.contents) for row in rows for side in row]
        result.batch_digest = zlib.crc32(repr(seen).encode())
        result.image_contents = {content for row in rows for content in row[0].contents}
        mean = fmean([sum(row[0].supervised[1:]) for row in rows] or [1])
        for by_rank in assign_micro_batches(rows, processor.family, self.ranks, packing.limit):
            own = self._load({indices[row]: rows[row] for row in by_rank[self.rank]}, result)
            has_image = any(rows[row][0].images for members in by_rank for row in members)
            if own or packing.in_lockstep:
                runs = has_image and packing.in_lockstep
                micro = pack_micro_batch(
                    own, self.spec, processor.normalization, packing, encoder_runs=runs
                )
                result.micro_batches.append(replace(micro, mean_answer_tokens=mean))
        return result

    def _prepare(
        self, step: int, headers: ImageHeaders, result: RankBatch
    ) -> dict[int, RowSamples]:
        batch: dict[int, RowSamples] = {}
        for index in self.order.batch(step):
            sizes, contents = headers.get(index, RowImages())
            try:
                if sides := self.processor.prepare_samples(self.dataset[index], sizes):
                    batch[index] = [identified(side, contents) for side in sides]
                    result.counts["cut"] += any(side.truncated for side in sides)
                else:
                    result.counts["dropped"] += 1
            except BadRow as error:
                result.add_problem(error)
        return batch

    def _load(self, rows: dict[int, RowSamples], result: RankBatch) -> dict[int, list[Sample]]:
        load = self.processor.loader(sum(len(sides[0].images) for sides in rows.values()))
        loaded = {}
        for index, sides in rows.items():
            try:
                loaded[index] = list(map(load, sides))
            except BadRow as error:
                result.add_problem(error)
        samples = [sample for sides in loaded.values() for sample in sides]
        result.counts.update(
            samples=len(loaded),
            tokens=sum(len(sample.tokens) for sample in samples),
            supervised_tokens=sum(sum(sample.supervised[1:]) for sample in samples),
            tiles=sum(len(image.pixels) for sample in samples for image in sample.images),
            encoded_tiles=sum(len(image.pixels) for image in distinct_images(samples)[0]),
        )
        return loaded


def prefetch(
    batches: RankBatches, steps: Sequence[int], workers: int, device: torch.device
) -> Generator[RankBatch, None, None]:
    """Collective at each batch, so all ranks must iterate together. Pins memory for a GPU."""
    workers = min(workers, len(steps))
    ahead = workers * PREFETCH_FACTOR
    headers: dict[int, ImageHeaders] = {}

    def gather_headers(coming: Sequence[int]) -> None:
        for step in coming if batches.ranks > 1 else ():
            batch, options = batches.order.batch(step), batches.processor.decoding
            headers[step] = gather_image_headers(batches.dataset, batch, options)

    gather_headers(steps[:ahead])
    keys = ((step, headers.pop(step, {})) for step in steps)
    loaded = in_workers(batches.__getitem__, keys, workers, pin_memory=device.type == "cuda")
    for position in range(ahead, ahead + len(steps)):
        # Gather first, so that a rank whose worker has failed leaves no other rank waiting.
        gather_headers(steps[position : position + 1])
        yield next(loaded)
