"""One rank's share of each step, made ready in worker processes."""

import gc
import os
import pickle
import signal
import warnings
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from threading import Thread
from typing import Any, Self

import torch
from torch.utils.data import DataLoader

from checkpoint.spec import ModelSpec
from tiletune.batching.bundles import Capacity, Sides, deal
from tiletune.batching.image_facts import ImageFacts, RowImages, gather_facts
from tiletune.batching.order import BatchOrder
from tiletune.data.dataset import Dataset
from tiletune.data.forks import attempt, results_of
from tiletune.data.processing.processor import Processor, identified
from tiletune.data.processing.sample import Normalization, Sample, distinct_images
from tiletune.data.rows.conversation import BadRow
from tiletune.families import architecture_of
from tiletune.model.inputs import Inputs

# What Share.counts holds. Summed over the data ranks, each describes the whole step.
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
_STEPS_PER_WORKER = 2
_SECONDS_BETWEEN_LOOKS = 0.5  # at whether the rank is alive


@dataclass(frozen=True)
class MicroBatch:
    inputs: Inputs
    rows: Sequence[int]  # of the dataset
    answer_tokens: Sequence[int]  # how many of the labels are each sample's

    @property
    def is_filler(self) -> bool:
        """One keeps a rank without samples in step with the others, and counts for nothing."""
        return not self.rows

    def to(self, device: torch.device) -> Self:
        return replace(self, inputs=self.inputs.to(device))


@dataclass
class Share:
    micro_batches: list[MicroBatch] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)
    problems: list[str] = field(default_factory=list)  # one message per bad row
    batch_digest: int = 0  # equal on all ranks, if they found the same samples in the batch

    def add_problem(self, error: BadRow) -> None:
        self.problems.append(str(error))
        self.counts["bad_rows"] += 1

    def pin_memory(self) -> Self:
        pinned = [replace(micro, inputs=micro.inputs.pin_memory()) for micro in self.micro_batches]
        return replace(self, micro_batches=pinned)


def pack_micro_batch(
    rows: Mapping[int, Sequence[Sample]],
    spec: ModelSpec,
    normalization: Normalization,
    *,
    encoder_runs: bool,
) -> MicroBatch:
    """`rows` are by their index in the dataset."""
    filler = Sample(tokens=[0, 0, 0], supervised=[False, True, True], images=[])
    samples = [sample for sides in rows.values() for sample in sides] or [filler]
    inputs = architecture_of(spec).pack(samples, normalization, encoder_runs)
    return MicroBatch(inputs, list(rows), [sum(sample.supervised[1:]) for sample in samples])


@dataclass(frozen=True)
class Shares(torch.utils.data.Dataset[Share]):
    """Indexed by step, or by a step and what is known of its images.

    Every rank tokenizes the whole batch, and so knows without a collective who takes what and
    whether anyone has an image. It decodes only its own images.
    """

    dataset: Dataset
    order: BatchOrder
    processor: Processor
    spec: ModelSpec
    micro_batch_size: int | Capacity
    rank: int
    ranks: int

    def __getitem__(self, key: int | tuple[int, ImageFacts]) -> Share:
        step, facts = key if isinstance(key, tuple) else (key, {})
        share = Share()
        batch = self._prepare(step, facts, share)
        if self.rank:  # rank 0 counts what concerns the whole batch
            share.counts.clear()
        indices, rows = list(batch), list(batch.values())
        seen = [(len(side.tokens), side.canvases, side.contents) for row in rows for side in row]
        share.batch_digest = zlib.crc32(repr(seen).encode())
        for by_rank in deal(rows, self.processor.architecture, self.ranks, self.micro_batch_size):
            own = self._load({indices[row]: rows[row] for row in by_rank[self.rank]}, share)
            encoder_runs = any(rows[row][0].images for members in by_rank for row in members)
            share.micro_batches.append(
                pack_micro_batch(
                    own, self.spec, self.processor.normalization, encoder_runs=encoder_runs
                )
            )
        return share

    def _prepare(self, step: int, facts: ImageFacts, record: Share) -> dict[int, Sides]:
        batch: dict[int, Sides] = {}
        for index in self.order.batch(step):
            sizes, contents = facts.get(index, RowImages())
            try:
                if sides := self.processor.prepare_sides(self.dataset[index], sizes):
                    batch[index] = [identified(side, contents) for side in sides]
                    record.counts["cut"] += any(side.truncated for side in sides)
                else:
                    record.counts["dropped"] += 1
            except BadRow as error:
                record.add_problem(error)
        return batch

    def _load(self, rows: dict[int, Sides], record: Share) -> dict[int, list[Sample]]:
        load = self.processor.loader(sum(len(sides[0].images) for sides in rows.values()))
        loaded = {}
        for index, sides in rows.items():
            try:
                loaded[index] = list(map(load, sides))
            except BadRow as error:
                record.add_problem(error)
        samples = [sample for sides in loaded.values() for sample in sides]
        record.counts.update(
            samples=len(loaded),
            tokens=sum(len(sample.tokens) for sample in samples),
            supervised_tokens=sum(sum(sample.supervised[1:]) for sample in samples),
            tiles=sum(len(image.pixels) for sample in samples for image in sample.images),
            encoded_tiles=sum(len(image.pixels) for image in distinct_images(samples)[0]),
        )
        return loaded

    def prefetch(
        self, steps: Sequence[int], workers: int, device: torch.device, *, fork: bool
    ) -> Iterator[Share]:
        """Each share is taken by all ranks together.

        Forks start at once, but keep a copy of all host memory that the rank later changes.
        """
        workers = min(workers, len(steps))
        ahead = workers * _STEPS_PER_WORKER
        known: dict[int, ImageFacts] = {}

        def measure(coming: Sequence[int]) -> None:
            for step in coming if self.ranks > 1 else ():
                known[step] = gather_facts(self.dataset, self.order.batch(step))

        measure(steps[:ahead])
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "This DataLoader will create")
            loader = DataLoader(
                _Attempts(self),
                batch_size=None,
                sampler=((step, known.pop(step, {})) for step in steps),
                num_workers=workers,
                prefetch_factor=_STEPS_PER_WORKER if workers else None,
                collate_fn=_Parcel if workers else _unchanged,
                pin_memory=device.type == "cuda",
                worker_init_fn=partial(_end_with_the_rank, os.getpid()),
                multiprocessing_context=("fork" if fork else "spawn") if workers else None,
                generator=torch.Generator(),  # or it draws from the global one
            )
            with _no_collection_in_forks() if device.type == "cuda" else nullcontext():
                shares = iter(loader)
        for position in range(ahead, ahead + len(steps)):
            # First, so that a rank whose worker has failed leaves nobody waiting for its facts.
            measure(steps[position : position + 1])
            yield from results_of([next(shares)])


@dataclass(frozen=True)
class _Attempts(torch.utils.data.Dataset[Share | Exception]):
    """Errors as values, since a DataLoader would bury their messages in a worker's traceback."""

    shares: Shares

    def __getitem__(self, key: tuple[int, ImageFacts]) -> Share | Exception:
        return attempt(lambda: self.shares[key])


class _Parcel:
    """Crosses to the rank as plain bytes, and arrives as its content.

    Shared memory would take a file descriptor for each of a step's many small tensors, and more
    of /dev/shm than a container has by default.
    """

    def __init__(self, content: Any) -> None:
        self._bytes = pickle.dumps(content)

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self._bytes,)


@contextmanager
def _no_collection_in_forks() -> Iterator[None]:
    """A fork that frees an inherited CUDA object crashes."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def _unchanged(share: Any) -> Any:
    return share


def _end_with_the_rank(rank_pid: int, _: int) -> None:
    """Stop signals reach the whole job, and the rank has yet to save. Only the rank ends us."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})

    def exit_when_the_rank_asks_or_dies() -> None:
        # torch's own check is not enough: the exit waits to send shares that nobody will read.
        while os.getppid() == rank_pid:
            received = signal.sigtimedwait({signal.SIGTERM}, _SECONDS_BETWEEN_LOOKS)
            if received and received.si_pid == rank_pid:
                break
        os._exit(0)

    Thread(target=exit_when_the_rank_asks_or_dies, daemon=True).start()
