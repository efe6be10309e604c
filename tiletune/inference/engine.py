"""The inference engine: greedy replies to a stream of prompts, with continuous batching."""

import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby, islice
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from tiletune.autotune.device import free_bytes
from tiletune.builder.model import compute_dtype
from tiletune.config.schema import Config
from tiletune.data.processor import REMEMBERED_IMAGES, Processor
from tiletune.data.sample import Sample, TiledImage, distinct_images
from tiletune.distributed.collectives import all_gather_objects
from tiletune.distributed.heartbeat import heartbeat
from tiletune.inference.decoding import DecodeBatch, greedy_tokens, overflow_error
from tiletune.models.common.model import Model
from tiletune.models.common.sample_packing import to_device
from tiletune.models.registry import family_of

Key = TypeVar("Key", bound=Hashable)

# Of the prompts of one pass. A longer one runs alone.
TOKENS_PER_PASS = 8192
# Prompts start once this share of the slots is free. One by one, each would read all the weights.
_REFILLED_SHARE = 4
# With more, a token's arithmetic outlasts the reading of the weights, and little is gained.
_MOST_ON_CPU, _MOST_ON_GPU = 16, 64


@dataclass(frozen=True)
class Request(Generic[Key]):
    key: Key
    prompt: Sample
    max_new_tokens: int
    scored: Sequence[Sample] = ()  # whose loss is wanted too

    @property
    def tokens(self) -> int:
        return sum(len(sample.tokens) for sample in (self.prompt, *self.scored))


class Reply(NamedTuple):
    text: str
    is_cut: bool  # it had not ended by the limit of new tokens


class Engine:
    def __init__(self, model: Model, processor: Processor, slots: int) -> None:
        self._model, self._processor, self._count = model, processor, slots
        # Not the processor's, which may date from before the tables' layout was known.
        self._family = family_of(model.spec)
        self._device = model.decoder.norm.scale.device
        self.loss = 0.0  # summed over all that has been scored

    @torch.no_grad()
    def replies(self, requests: Iterable[Request[Key]]) -> Iterator[tuple[Key, Reply]]:
        """As they end."""
        slots = DecodeBatch(self._model, self._count, self._processor.normalization, self._device)
        encode = lru_cache(REMEMBERED_IMAGES)(self._encode)
        running: dict[int, tuple[Request[Key], list[int]]] = {}  # by slot

        def image_states(samples: Sequence[Sample]) -> Tensor | None:
            images, _ = distinct_images(samples)
            join = self._family.joined_states
            return join(images, list(map(encode, images))) if images else None

        def take(asked: list[int], logits: Tensor) -> Iterator[tuple[Key, Reply]]:
            heartbeat()
            for slot, token in zip(asked, greedy_tokens(logits), strict=True):
                request, tokens = running[slot]
                tokens.append(token)
                goes_on = token not in self._processor.stop_tokens
                if not goes_on or len(tokens) == request.max_new_tokens:
                    del running[slot]
                    yield request.key, Reply(self._processor.decode(tokens), is_cut=goes_on)

        def advance(until: int) -> Iterator[tuple[Key, Reply]]:
            while len(running) > until:
                last = {slot: tokens[-1] for slot, (_, tokens) in running.items()}
                yield from take(list(last), slots.decode_step(last))

        with slots.opened():
            for group in _passes(requests, self._count):
                yield from advance(until=self._count - len(group))
                free = (slot for slot in range(self._count) if slot not in running)
                placed = dict(zip(free, group, strict=False))
                running |= {slot: (request, []) for slot, request in placed.items()}
                prompts = {slot: request.prompt for slot, request in placed.items()}
                scored = [sample for request in group for sample in request.scored]
                logits, loss = slots.prefill(prompts, scored, image_states)
                self.loss += float(loss)
                if not math.isfinite(self.loss):
                    raise overflow_error()
                yield from take(list(placed), logits)
            yield from advance(until=0)

    def _encode(self, image: TiledImage) -> Tensor:
        packed = self._family.pack_images([image], self._processor.normalization)
        heartbeat()
        return self._model.encode(to_device(packed, self._device))


def _passes(requests: Iterable[Request[Key]], slots: int) -> Iterator[list[Request[Key]]]:
    """Requests with the same images stay together where they fit, to share their first tokens."""
    group: list[Request[Key]] = []
    for _, alike in groupby(requests, lambda request: request.prompt.contents or object()):
        while same_image := list(islice(alike, slots)):
            if group and len(group) + len(same_image) > slots // _REFILLED_SHARE:
                yield group
                group = []
            for request in same_image:
                if group and sum(r.tokens for r in (*group, request)) > TOKENS_PER_PASS:
                    yield group
                    group = []
                group.append(request)
    if group:
        yield group


def slots_for(config: Config, model: Model, device: torch.device, max_new_tokens: int) -> int:
    """Collective. With `auto`, the longest samples' caches fill half of the free memory."""
    if isinstance(config.train.micro_batch_size, int):
        return config.train.micro_batch_size
    text, family = model.spec.text, family_of(model.spec)
    image = family.image_sizes([family.fullest_canvas()])
    tokens = min(config.data.max_tokens, text.max_positions) + max_new_tokens
    keys = tokens * (text.layers - image.cross_layers) + image.image_states * image.cross_layers
    key_bytes = text.kv_heads * text.head_dim * compute_dtype(config, device).itemsize
    room = min(all_gather_objects(free_bytes(device))) / 2
    fitting = int(room * config.mesh.tp / (2 * keys * key_bytes))
    return max(min(fitting, _MOST_ON_GPU if device.type == "cuda" else _MOST_ON_CPU), 1)
