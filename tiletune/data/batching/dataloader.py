"""A rank's batches, made ready ahead of their steps in worker processes."""

import multiprocessing
import os
import pickle
import signal
import warnings
from collections.abc import Generator, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from threading import Thread
from typing import Any, cast

import torch
from torch.utils.data import DataLoader

from tiletune.data.batching.micro_batches import RankBatch, RankBatches
from tiletune.data.batching.shared_images import ImageHeaders, gather_image_headers
from tiletune.data.batching.shared_memory import InSharedMemory
from tiletune.data.workers import adopt_environment, attempt, fork_server, results_of

STEPS_PER_WORKER = 2
_SECONDS_BETWEEN_CHECKS = 0.5  # of whether the rank is alive


def prefetch(
    batches: RankBatches, steps: Sequence[int], workers: int, device: torch.device
) -> Generator[RankBatch, None, None]:
    """Each batch is taken by all ranks together. For a GPU, it comes in pinned memory."""
    workers = min(workers, len(steps))
    ahead = workers * STEPS_PER_WORKER
    known: dict[int, ImageHeaders] = {}

    def measure(coming: Sequence[int]) -> None:
        for step in coming if batches.ranks > 1 else ():
            known[step] = gather_image_headers(batches.dataset, batches.order.batch(step))

    measure(steps[:ahead])
    with warnings.catch_warnings(), fork_server() if workers else nullcontext() as context:
        warnings.filterwarnings("ignore", "This DataLoader will create")
        loader = DataLoader(
            _Attempts(pickle.dumps(batches) if workers else batches),
            batch_size=None,
            sampler=((step, known.pop(step, {})) for step in steps),
            num_workers=workers,
            prefetch_factor=STEPS_PER_WORKER if workers else None,
            collate_fn=InSharedMemory if workers else _unchanged,
            pin_memory=device.type == "cuda",
            worker_init_fn=partial(_start_worker, {**os.environ}),
            multiprocessing_context=context,
            generator=torch.Generator(),  # or it draws from the global one
        )
        loaded = iter(loader)
    for position in range(ahead, ahead + len(steps)):
        # First, so that a rank whose worker has failed leaves nobody waiting for its facts.
        measure(steps[position : position + 1])
        yield from results_of([next(loaded)])


class _Attempts(torch.utils.data.Dataset[RankBatch | Exception]):
    """Errors as values, since a DataLoader would bury their messages in a worker's traceback."""

    def __init__(self, batches: RankBatches | bytes) -> None:
        """Workers get bytes, and unpickle them side by side: a tokenizer takes up to a second."""
        self._batches = batches

    def __getitem__(self, key: tuple[int, ImageHeaders]) -> RankBatch | Exception:
        return attempt(lambda: self._unpickled()[key])

    def _unpickled(self) -> RankBatches:
        batches = self._batches
        self._batches = pickle.loads(batches) if isinstance(batches, bytes) else batches
        return cast(RankBatches, self._batches)


def _unchanged(batch: Any) -> Any:
    return batch


def _start_worker(environment: Mapping[str, str], _: int) -> None:
    adopt_environment(environment)
    _end_with_the_rank()


def _end_with_the_rank() -> None:
    """Stop signals reach the whole job, and the rank has yet to save. Only the rank ends us."""
    rank = multiprocessing.parent_process()
    assert rank is not None

    def exit_when_the_rank_asks_or_dies() -> None:
        # torch's own check watches the fork server, which lives as long as its workers do.
        while rank.is_alive():
            received = signal.sigtimedwait({signal.SIGTERM}, _SECONDS_BETWEEN_CHECKS)
            if received and received.si_pid == rank.pid:
                break
        os._exit(0)

    Thread(target=exit_when_the_rank_asks_or_dies, daemon=True).start()
