"""How much the engine runs at once: the KV cache's shape, and the requests of each prefill."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby, islice
from typing import Any, NamedTuple

import torch

from tiletune.autotune.device import free_bytes
from tiletune.builder.model import compute_dtype
from tiletune.config.schema import Config
from tiletune.distributed.collectives import all_gather_objects
from tiletune.inference.request import Request
from tiletune.models.common.model import Model
from tiletune.models.family import Family
from tiletune.models.registry import family_of

# In a larger batch, arithmetic outlasts the reading of the weights, so little more is gained.
_MOST_SLOTS_ON_CPU, _MOST_SLOTS_ON_GPU = 64, 512
_MOST_PREFILL_TOKENS_ON_CPU, _MOST_PREFILL_TOKENS_ON_GPU = 2**13, 2**16
# A prefill waits for this fraction of the slots. One by one, each would read all the weights.
_PREFILL_FRACTION = 4
_GPU_STEPS_PER_SYNC = 8
_ACTIVATIONS_PER_TOKEN = 8  # a prefill's peak, in multiples of the model's widest layer output
_CACHE_HEADROOMS, _CACHE_ALIGNMENT = (1.5, 1.125), 16


class CacheShape(NamedTuple):
    slots: int
    keys: int  # per slot, in a self-attention layer
    cross_keys: int


@dataclass(frozen=True)
class Limits:
    slots: int = 1
    prefill_requests: int = 1
    prefill_tokens: int = _MOST_PREFILL_TOKENS_ON_CPU  # of text, and as many again in the encoder
    most_cached_keys: float = math.inf  # over all slots and layers
    steps_per_sync: int = 1  # decode steps that run before the host reads their tokens
    cuda_graphs: bool = False

    def requests_per_prefill(self, shape: CacheShape) -> int:
        """If memory leaves the cache fewer slots, a prefill waits for fewer of them too."""
        return self.slots if shape.slots == self.slots else max(shape.slots // _PREFILL_FRACTION, 1)

    def cache_shape(self, family: Family[Any], keys: int, images: int) -> CacheShape:
        """The most slots that fit. Headroom for longer rows is generous if it costs no slot."""
        image, layers = family.image_sizes([family.fullest_canvas()]), family.spec.text.layers
        cross_keys = images * image.image_states if image.cross_layers else 0
        for headroom in _CACHE_HEADROOMS:
            capacity = math.ceil(keys * headroom / _CACHE_ALIGNMENT) * _CACHE_ALIGNMENT
            per_slot = capacity * (layers - image.cross_layers) + cross_keys * image.cross_layers
            slots = int(max(min(self.slots, self.most_cached_keys / per_slot), 1))
            if slots == self.slots:
                break
        return CacheShape(slots, capacity, cross_keys)


def is_gpu(device: torch.device) -> bool:
    return device.type == "cuda"


def limits_for(config: Config, model: Model, device: torch.device, requests: int) -> Limits:
    """Collective. The KV cache may take 60% of the free memory, and a prefill 25%."""
    text, family, on_gpu = model.spec.text, family_of(model.spec), is_gpu(device)
    free = min(all_gather_objects(free_bytes(device))) if requests > 1 else math.inf
    values = free / compute_dtype(config, model.spec, device).itemsize
    slots = _MOST_SLOTS_ON_GPU if on_gpu else _MOST_SLOTS_ON_CPU
    most_cached_keys = 0.6 * values * config.mesh.tp / (2 * text.kv_heads * text.head_dim)
    if isinstance(config.train.micro_batch_size, int):
        slots = config.train.micro_batch_size
    state_dim = family.image_sizes([family.fullest_canvas()]).state_dim
    widest = max(text.intermediate_size, model.spec.vision.intermediate_size, state_dim)
    most_tokens = _MOST_PREFILL_TOKENS_ON_GPU if on_gpu else _MOST_PREFILL_TOKENS_ON_CPU
    return Limits(
        slots=max(min(slots, requests), 1),
        prefill_requests=max(slots // _PREFILL_FRACTION, 1),
        prefill_tokens=int(min(0.25 * values / (_ACTIVATIONS_PER_TOKEN * widest), most_tokens)),
        most_cached_keys=most_cached_keys,
        steps_per_sync=_GPU_STEPS_PER_SYNC if on_gpu else 1,
        cuda_graphs=on_gpu and config.train.cuda_graphs and config.mesh.tp == 1,
    )


def prefill_batches(
    requests: Iterable[Request], family: Family[Any], limits: Limits
) -> Iterator[list[Request]]:
    """Neighbours that share their images or a conversation stay together where they fit."""
    batch: list[Request] = []
    encoded: set[int | None] = set()  # the digests of the batch's images
    text_tokens = encoder_tokens = 0

    def new_encoder_tokens(request: Request) -> int:
        images = (request.scored or request.prompt).images
        new = [image.canvas for image in images if image.content not in encoded]
        return family.image_sizes(new).encoder_tokens

    for related in _related(requests, limits.slots):
        is_full = len(batch) + len(related) > limits.prefill_requests
        for request in related:
            added = new_encoder_tokens(request)
            is_full |= added > 0 and encoder_tokens + added > limits.prefill_tokens
            is_full |= text_tokens + _new_tokens(request, batch) > limits.prefill_tokens
            if batch and is_full:
                yield batch
                batch, encoded, text_tokens, encoder_tokens = [], set(), 0, 0
                added = new_encoder_tokens(request)
            text_tokens += _new_tokens(request, batch)
            encoder_tokens += added
            encoded |= {*(request.scored or request.prompt).contents} - {None}
            batch.append(request)
            is_full = False
    if batch:
        yield batch


def _related(requests: Iterable[Request], most: int) -> Iterator[list[Request]]:
    def beginning(request: Request) -> object:
        return request.prompt.contents[:1] or request.conversation or object()

    for _, related in groupby(requests, beginning):
        while part := list(islice(related, most)):
            yield part


def _new_tokens(request: Request, batch: list[Request]) -> int:
    """Those that the request adds to a prefill. A conversation's turns are packed only once."""
    longest = request.scored or request.prompt
    if batch and batch[-1].prompt.is_prefix_of(longest):
        return len(longest.tokens) - len(batch[-1].prompt.tokens)
    return len(longest.tokens)
