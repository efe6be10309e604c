"""CUDA graphs for training and decoding: one per bucket of shapes, checked before it is used."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from typing import Any

import torch
from torch import Tensor

from dtensor_ext._torch_internals import abandon_capture
from tiletune.distributed.heartbeat import heartbeat
from tiletune.models.common.sample_packing import map_tensors

Work = Callable[[Any], Tensor]  # what a graph captures. Running it twice must do no harm

MAX_GRAPHS = 64
_SIGHTINGS_TO_CAPTURE = 2  # a bucket that comes once would not repay its capture
# Attention's backward is nondeterministic, so even two eager passes differ by a few epsilons.
_ROUNDINGS_ALLOWED = 8


def bucket_of(inputs: Any) -> Hashable:
    """The graph cache's key: all shapes, dtypes and Python values, but no tensor's contents."""
    bucket: Hashable = map_tensors(inputs, lambda tensor: (tensor.shape, tensor.dtype))
    return bucket


class GraphPool:
    """The stream and the memory pool that all graphs share."""

    def __init__(self, device: torch.device, priority: int) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device, priority)
        self._pool = torch.cuda.graph_pool_handle()

    @contextmanager
    def on_stream(self) -> Iterator[None]:
        """Runs on the capture stream. A warm-up here keeps cuBLAS's workspace out of the pool."""
        torch.cuda.synchronize(self._device)
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            torch.cuda.synchronize(self._device)

    def capture(self, work: Callable[[], object]) -> Callable[[], None]:
        """Returns the replay function. No tensor that `work` allocates may outlive it."""
        graph = torch.cuda.CUDAGraph()
        # Other threads pin batches and save checkpoints meanwhile.
        capture = torch.cuda.graph(graph, self._pool, self._stream, "thread_local")
        try:
            with self.on_stream(), capture:
                work()
        except Exception:
            self._recover()
            raise
        return graph.replay

    def _recover(self) -> None:
        """A failed capture leaves the allocator and the RNG in capture mode. Resets both."""
        with suppress(RuntimeError):
            abandon_capture(self._device, self._pool)
        fresh = torch.Generator(self._device).manual_seed(torch.initial_seed())
        torch.cuda.default_generators[self._device.index].graphsafe_set_state(fresh)


@dataclass(frozen=True)
class _Graph:
    inputs: list[Tensor]
    replay: Callable[[], None]
    output: Tensor


class CudaGraphs:
    """Nothing in the pool outlives a replay, so graphs can replay in any order."""

    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        on_failure: Callable[[str], None],
        priority: int = 0,  # of the stream
    ) -> None:
        """After a failure, which `on_failure` is told the cause of, all work runs eagerly."""
        self._device, self._dtype, self._on_failure = device, dtype, on_failure
        self._priority, self._has_failed = priority, False
        self.release()

    def release(self) -> None:
        """Frees the pool. Buckets are captured again as they come."""
        self._graphs: dict[Hashable, _Graph] = {}
        self._sightings = Counter[Hashable]()
        self._buffers: dict[Hashable, Tensor] = {}
        self._pool: GraphPool | None = None

    def prepare(self, work: Work, coming: Sequence[Any]) -> None:
        """Captures a graph for each of the coming inputs whose bucket recurs."""
        for inputs in coming:
            bucket = bucket_of(inputs)
            if self._has_failed or bucket in self._graphs or len(self._graphs) >= MAX_GRAPHS:
                continue
            self._sightings[bucket] += 1
            is_due = self._sightings[bucket] >= _SIGHTINGS_TO_CAPTURE
            if is_due and (fault := self._capture(work, inputs)):
                self._has_failed = True
                self.release()
                self._on_failure(fault)

    def replay(self, inputs: Any) -> Tensor | None:
        """The work's output, valid until the next replay. None if the bucket has no graph."""
        graph = self._graphs.get(bucket_of(inputs))
        if graph is None:
            return None
        for buffer, tensor in zip(graph.inputs, _tensors(inputs), strict=True):
            buffer.copy_(tensor, non_blocking=True)
        graph.replay()
        return graph.output

    def _capture(self, work: Work, inputs: Any) -> str | None:
        """Adds a graph, and checks its first replay. Returns what is wrong with it, if anything."""
        pool = self._pool = self._pool or GraphPool(self._device, self._priority)
        static = self._static(inputs)
        with pool.on_stream():
            eager, expected = self._result(lambda: work(static), inputs)
        if not all(bool(values.isfinite().all()) for values in expected):
            return None  # fp16 has overflowed, so the capture waits for the bucket's next turn
        output = torch.empty_like(eager)
        try:
            replay = pool.capture(lambda: output.copy_(work(static)))
            self._graphs[bucket_of(inputs)] = _Graph(_tensors(static), replay, output)
            _, found = self._result(lambda: self.replay(inputs), inputs)
        except Exception as error:
            cause = str(error.__context__ or error).partition("\n")[0]
            return f"a capture failed. {cause}"
        error_size = max(map(_relative_error, found, expected))
        if not error_size <= self._tolerance():
            return f"a replay differs from the eager result by {error_size:.2g} of its size."
        return None

    def _static(self, inputs: Any) -> Any:
        """Copies `inputs` to static device buffers, which graphs share where the shapes match."""
        places = count()

        def buffer(tensor: Tensor) -> Tensor:
            key = next(places), tensor.shape, tensor.dtype
            if key not in self._buffers:
                self._buffers[key] = torch.empty_like(tensor, device=self._device)
            return self._buffers[key].copy_(tensor)

        return map_tensors(inputs, buffer)

    def _result(self, run: Callable[[], Tensor | None], inputs: Any) -> tuple[Tensor, list[Tensor]]:
        """The output, and the values that a replay is checked on: each entry of its first dim."""
        output = run()
        assert output is not None
        heartbeat()
        return output, list(output.clone())

    def _tolerance(self) -> float:
        if torch.are_deterministic_algorithms_enabled():
            return 0.0
        return _ROUNDINGS_ALLOWED * torch.finfo(self._dtype).eps


def _relative_error(found: Tensor, expected: Tensor) -> float:
    size = expected.norm().clamp(min=torch.finfo(expected.dtype).tiny)
    return float(((found - expected).norm() / size).nan_to_num(torch.inf))


def _tensors(inputs: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_tensors(inputs, found.append)
    return found
