"""The inference engine: replies to a stream of requests, with continuous batching."""

import math
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from random import Random
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tiletune.cuda_graphs import CudaGraphs
from tiletune.data.processor import Processor
from tiletune.distributed.heartbeat import heartbeat
from tiletune.errors import UserError
from tiletune.inference.decoding import DecodeBatch
from tiletune.inference.request import Reply, Request
from tiletune.inference.sampling import GREEDY, SHORTEST_LOOP, Sampling, end_of_first_repeat
from tiletune.inference.scheduler import CacheShape, Limits, prefill_batches
from tiletune.models.common.model import Model
from tiletune.models.registry import family_of

_TOKENS_PER_LOOP_CHECK = 8
_REMEMBERED_PREFILLS = 32  # after so many without a long row, the cache trades length for slots


@dataclass
class Generation:
    """A reply so far."""

    key: Any
    limit: int
    random: Random | None
    tokens: list[int] = field(default_factory=list)
    log_prob: float = 0.0
    is_finished: bool = False
    is_looped: bool = False

    def append(self, token: int, log_prob: float, is_stop: bool) -> None:
        self.tokens.append(token)
        self.log_prob += log_prob
        is_full = len(self.tokens) == self.limit
        self.is_finished = is_stop or is_full
        # A default limit is twice the longest right answer, so no right answer is taken for a loop.
        shortest = SHORTEST_LOOP if is_full else max(SHORTEST_LOOP, self.limit // 2)
        is_due = is_full or len(self.tokens) % _TOKENS_PER_LOOP_CHECK == 0
        may_loop = is_due and not is_stop and len(self.tokens) >= shortest
        if may_loop and (end := end_of_first_repeat(self.tokens, shortest)):
            del self.tokens[end:]
            self.is_finished = self.is_looped = True


class Engine:
    def __init__(
        self,
        model: Model,
        processor: Processor,
        limits: Limits,
        device: torch.device,
        say: Callable[[str], None],
        sampling: Sampling = GREEDY,
        # Ranks that run the same requests and must stay in lockstep, as under FSDP.
        lockstep: dist.ProcessGroup | None = None,
    ) -> None:
        self.limits, self._model, self._processor = limits, model, processor
        self._device, self._sampling, self._lockstep = device, sampling, lockstep
        # Not the processor's family, whose spec may lack the layout of the loaded tables.
        self._family = family_of(model.spec)
        self._graphs = None
        if limits.cuda_graphs:
            # Freeing a graph frees its stream's cuBLAS workspace, and torch reuses streams. Another
            # priority keeps these off the stream of the training graphs, which are still in use.
            notice = "Decoding goes on without CUDA graphs: {}".format
            dtype = model.decoder.norm.scale.dtype
            self._graphs = CudaGraphs(device, dtype, lambda fault: say(notice(fault)), priority=-1)
        self._batch: DecodeBatch | None = None
        self._running: dict[int, Generation] = {}  # by slot
        self._unreported: list[Generation] = []
        self._needs = deque[tuple[int, int]](maxlen=_REMEMBERED_PREFILLS)
        self.loss = 0.0  # summed over all `scored` samples

    @torch.no_grad()
    def generate(self, requests: Iterable[Request]) -> Generator[list[Generation], None, None]:
        """Yields the generations that have grown, each time that the host reads new tokens."""
        for batch in prefill_batches(requests, self._family, self.limits):
            if shape := self._new_cache_shape(batch):
                yield from self._decode(most_running=0)
                self.close()
                settings = self._processor.normalization, self._sampling, self._device, self._graphs
                self._batch = DecodeBatch(self._model, shape, *settings)
            assert self._batch
            slots, size = (
                self._batch.shape.slots,
                self.limits.requests_per_prefill(self._batch.shape),
            )
            for start in range(0, len(batch), size):
                part = batch[start : start + size]
                yield from self._decode(most_running=slots - len(part))
                yield from self._prefill(part)
        yield from self._decode(most_running=0)
        yield from self._report()

    def reply(self, generation: Generation) -> Reply:
        is_cut = generation.tokens[-1] not in self._processor.stop_tokens
        text = self._processor.decode(generation.tokens)
        confidence = float(f"{math.exp(generation.log_prob):.5g}")
        return Reply(text, is_cut, confidence, generation.is_looped, len(generation.tokens))

    def close(self) -> None:
        """Frees the KV cache and the CUDA graphs."""
        if self._batch:
            self._batch.close()
        self._batch = None

    def _limit(self, request: Request) -> int:
        room = self._model.spec.text.max_positions - len(request.prompt.tokens)
        return min(request.max_new_tokens, room)

    def _new_cache_shape(self, batch: Sequence[Request]) -> CacheShape | None:
        """None while the cache holds these requests, unless another would have twice the slots."""
        # A finished slot keeps decoding until the host next reads the tokens.
        keys = (
            max(len(r.prompt.tokens) + self._limit(r) for r in batch) + self.limits.steps_per_sync
        )
        self._needs.append((keys, max(len(request.prompt.images) for request in batch)))
        keys, images = map(max, zip(*self._needs, strict=True))
        shape = self.limits.cache_shape(self._family, keys, images)
        current = self._batch and self._batch.shape
        fits = current and keys <= current.keys and shape.cross_keys <= current.cross_keys
        return None if current and fits and shape.slots < 2 * current.slots else shape

    def _prefill(self, requests: Sequence[Request]) -> Iterator[list[Generation]]:
        assert self._batch
        free = (slot for slot in range(self._batch.shape.slots) if slot not in self._running)
        placed = dict(zip(free, requests, strict=False))
        for slot, request in placed.items():
            seed = f"{self._sampling.seed} {request.key}"
            random = Random(seed) if self._sampling.temperature else None
            self._running[slot] = Generation(request.key, self._limit(request), random)
        chosen, loss = self._batch.prefill(placed, self._uniform(list(placed), 1)[0])
        yield from self._read(list(placed), chosen[None], loss)

    def _decode(self, most_running: int) -> Iterator[list[Generation]]:
        while len(self._running) > most_running:
            assert self._batch
            slots = sorted(self._running)
            left = max(own.limit - len(own.tokens) for own in self._running.values())
            uniform = self._uniform(slots, min(self.limits.steps_per_sync, left))
            last_tokens = {slot: self._running[slot].tokens[-1] for slot in slots}
            yield from self._read(slots, self._batch.decode(last_tokens, uniform))

    def _uniform(self, slots: Sequence[int], steps: int) -> Tensor:
        """[steps, slots]. Each request has its own generator, so its batch does not affect it."""
        randoms = [random for slot in slots if (random := self._running[slot].random)]
        if not randoms:
            return torch.zeros(steps, len(slots))
        return torch.tensor([[random.random() for random in randoms] for _ in range(steps)])

    def _read(
        self, slots: Sequence[int], chosen: Tensor, loss: Tensor | float = 0.0
    ) -> Iterator[list[Generation]]:
        """Waits for the device. The caller first gets the earlier tokens, to work on meanwhile."""
        yield from self._report()
        if self._lockstep:  # so that a difference in rounding cannot make the ranks diverge
            dist.broadcast(chosen := chosen.contiguous(), group=self._lockstep, group_src=0)
        self.loss += float(loss)
        for slot, (tokens, log_probs) in zip(slots, chosen.permute(2, 1, 0).tolist(), strict=True):
            self._unreported.append(generation := self._running[slot])
            for token, log_prob in zip(map(int, tokens), log_probs, strict=True):
                if not math.isfinite(log_prob + self.loss):
                    raise UserError(
                        "The model's output is not finite, as when its activations overflow fp16. "
                        "Set train.precision=bf16 or fp32, or look for damage with "
                        "`tiletune convert PATH --verify`."
                    )
                generation.append(token, log_prob, token in self._processor.stop_tokens)
                if generation.is_finished:
                    del self._running[slot]
                    break
        heartbeat()
        if self.limits.steps_per_sync == 1:  # nothing runs in the background
            yield from self._report()

    def _report(self) -> Iterator[list[Generation]]:
        grown, self._unreported = self._unreported, []
        if grown:
            yield grown
