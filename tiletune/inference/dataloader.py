"""Runs a dataset's rows through the engine: workers prepare them, and the ranks share them out."""

from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from torch.distributed.fsdp import FSDPModule

from tiletune.autotune.device import worker_count
from tiletune.config.schema import Config
from tiletune.data.batching.shared_images import linked_by_images, split_over_ranks
from tiletune.data.dataset import Dataset
from tiletune.data.processor import Prepared, Processor
from tiletune.data.sample import Sample
from tiletune.data.workers import in_workers, start_fork_server
from tiletune.distributed.collectives import all_gather_objects
from tiletune.distributed.mesh import World
from tiletune.inference.engine import Engine
from tiletune.inference.request import Reply, Request
from tiletune.inference.scheduler import limits_for
from tiletune.models.common.model import Model

Outcome = TypeVar("Outcome", covariant=True)
Load = Callable[[Prepared], Sample]

# Rows that share an image are found within a window. The first is short, for a quick start. Later
# ones are long, because each starts new workers.
_FIRST_WINDOW, _LATER_WINDOWS = 2**12, 2**16
_ROWS_PER_CHUNK, _MOST_ROWS_PER_CHUNK = 16, 64  # what a worker sends at once


class PreparedRow(NamedTuple):
    requests: Sequence[Request]  # each keyed by the row and a number that tells them apart
    details: Any  # for `Task.finish`


class Task(Protocol[Outcome]):
    """What a command asks about each row. It is pickled for the workers."""

    @property
    def dataset(self) -> Dataset: ...

    @property
    def processor(self) -> Processor: ...

    def prepare(self, row: int, load: Load) -> PreparedRow:
        """Runs in a worker."""

    def finish(self, details: Any, replies: Sequence[Reply]) -> Outcome:
        """Runs on the rank that answered. `replies` are in the order of the requests' keys."""


@dataclass(frozen=True)
class RowRunner(Generic[Outcome]):
    task: Task[Outcome]
    engine: Engine
    config: Config
    world: World
    ranks_per_model: int  # neighbouring ranks that hold one model between them, and share rows

    @classmethod
    def of(
        cls,
        task: Task[Outcome],
        model: Model,
        requests: int,
        config: Config,
        world: World,
        say: Callable[[str], None],
        *,
        is_gathered: bool = False,  # for a model under FSDP
    ) -> "RowRunner[Outcome]":
        """Collective."""
        limits, lockstep = limits_for(config, model, world.device, requests), None
        if isinstance(model, FSDPModule):
            limits = replace(limits, cuda_graphs=False)
            if not is_gathered:
                # Each token gathers the weights, so the ranks that shard them run the same rows.
                limits, lockstep = (
                    replace(limits, steps_per_sync=1),
                    world.mesh["shard"].get_group(),
                )
        engine = Engine(model, task.processor, limits, world.device, say, lockstep=lockstep)
        return cls(task, engine, config, world, world.tp * (lockstep.size() if lockstep else 1))

    def run(self, rows: Sequence[int]) -> Generator[dict[int, Outcome], None, None]:
        """Collective. Every rank gets all outcomes, some rows at a time, as their replies end.

        The first yield, which may be empty, follows the first prefill and so ends the start-up.
        """
        start, size = 0, _FIRST_WINDOW
        with closing(self.engine):
            while window := rows[start : start + size]:
                yield from self._run_window(window)
                start, size = start + size, _LATER_WINDOWS

    def _run_window(self, rows: Sequence[int]) -> Iterator[dict[int, Outcome]]:
        models, left = self.world.size // self.ranks_per_model, len(rows)
        groups = split_over_ranks(linked_by_images(self.task.dataset, rows), models)
        # Ranks wait for each other to exchange outcomes, so they first collect several.
        per_exchange = self.engine.limits.prefill_requests if models > 1 else 1
        fewest = 0  # for the first exchange
        with closing(self._outcomes(groups[self.world.rank // self.ranks_per_model])) as own:
            while left:
                found = next(own, {})
                while len(found) < fewest and (more := next(own, None)) is not None:
                    found |= more
                for part in all_gather_objects(found)[:: self.ranks_per_model]:
                    found |= part
                left, fewest = left - len(found), per_exchange
                yield found

    def _outcomes(self, groups: list[list[int]]) -> Generator[dict[int, Outcome], None, None]:
        chunks = _chunks(groups)
        waiting: dict[int, tuple[int, Any, dict[Any, Reply]]] = {}
        complete = deque[int]()

        def requests() -> Iterator[Request]:
            for chunk in in_workers(partial(_prepare, self.task), chunks, self._workers(chunks)):
                for row, (own, details) in chunk.items():
                    waiting[row] = len(own), details, {}
                    if not own:
                        complete.append(row)
                    yield from own

        def finished() -> dict[int, Outcome]:
            outcomes = {}
            while complete:
                _, details, replies = waiting.pop(row := complete.popleft())
                outcomes[row] = self.task.finish(details, [replies[k] for k in sorted(replies)])
            return outcomes

        for grown in self.engine.generate(requests()):
            for generation in (generation for generation in grown if generation.is_finished):
                count, _, replies = waiting[row := generation.key[0]]
                replies[generation.key] = self.engine.reply(generation)
                if len(replies) == count:
                    complete.append(row)
            yield finished()
        yield finished()

    def _workers(self, chunks: Sequence[Sequence[int]]) -> int:
        family = self.task.processor.family
        image_bytes = (
            family.fullest_canvas(self.config.data.max_tokens).tiles
            * 3
            * family.spec.vision.tile_size**2
        )
        workers = worker_count(self.config, self.world.device, _ROWS_PER_CHUNK * image_bytes)
        return min(workers, len(chunks)) if len(chunks) > 1 else 0


def warm_up_workers(config: Config, world: World) -> None:
    """Lets the workers' fork server import torch while the data and the model load."""
    if worker_count(config, world.device, 0):
        start_fork_server()


def _chunks(groups: Sequence[Sequence[int]]) -> list[list[int]]:
    """A group of rows that share images is split only if it would take too much memory."""
    chunks: list[list[int]] = []
    for group in groups:
        for place, row in enumerate(group):
            most = _ROWS_PER_CHUNK if place == 0 else _MOST_ROWS_PER_CHUNK
            if not chunks or len(chunks[-1]) >= most:
                chunks.append([])
            chunks[-1].append(row)
    return chunks


def _prepare(task: Task[Any], rows: Sequence[int]) -> dict[int, PreparedRow]:
    load = task.processor.loader()
    return {row: task.prepare(row, load) for row in rows}
