"""Prefill and decode steps over a KV cache, and token-by-token generation with sampling."""

from collections.abc import Callable, Collection, Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tiletune.data.sample import Normalization, Sample
from tiletune.distributed.heartbeat import heartbeat
from tiletune.distributed.loss_parallel import summed_cross_entropy
from tiletune.distributed.tensor_parallel import whole_logits
from tiletune.errors import UserError
from tiletune.models.common.block import Attention
from tiletune.models.common.kv_cache import KVCache, plan_decoding
from tiletune.models.common.model import Model
from tiletune.models.common.sample_packing import PackedBatch, token_indices
from tiletune.models.family import CrossKV
from tiletune.models.registry import family_of


class DecodeBatch:
    """For use within `opened()`, and with no gradients."""

    def __init__(
        self, model: Model, count: int, normalization: Normalization, device: torch.device
    ) -> None:
        self._model, self._normalization, self._device = model, normalization, device
        self._family = family_of(model.spec)
        self._caches = {layer: KVCache(count) for layer in model.decoder.layers}
        self._lengths: dict[int, int] = {}
        self._cross_kvs: dict[int, CrossKV] = {}

    @contextmanager
    def opened(self) -> Iterator[None]:
        for layer, cache in self._caches.items():
            _attention(layer).cache = cache
        try:
            yield
        finally:
            for layer in self._caches:
                _attention(layer).cache = None

    def prefill(
        self,
        prompts: Mapping[int, Sample],
        scored: Sequence[Sample] = (),
        image_states: Callable[[Sequence[Sample]], Tensor | None] | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The logits after each slot's prompt, and from the same pass the summed loss of `scored`.

        `image_states` stands in for the encoder.
        """
        samples = [*prompts.values(), *scored]
        inputs, cross_kvs = self._family.pack_prompts(samples, self._normalization)
        rows = {slot: own.all for slot, own in zip(prompts, token_indices(samples), strict=False)}
        ends = torch.stack([own[-1] for own in rows.values()])
        inputs = replace(inputs, logits_to_keep=torch.cat([ends, inputs.logits_to_keep]))
        if image_states:
            inputs = replace(inputs, images=None, image_states=image_states(samples))
        inputs, loss = inputs.to(self._device), torch.zeros((), device=self._device)

        def loss_head(states: Tensor, head: Tensor) -> Tensor:
            if scored:
                loss.add_(summed_cross_entropy(states[len(ends) :], head, inputs.labels))
            return whole_logits(states[: len(ends)], head)

        logits = self._model(inputs, loss_head)
        seeing = {
            slot: cross_kv for slot, cross_kv in zip(prompts, cross_kvs, strict=False) if cross_kv
        }
        self._cross_kvs = {
            s: cross_kv for s, cross_kv in self._cross_kvs.items() if s not in prompts
        } | seeing
        self._lengths |= {slot: len(own) for slot, own in rows.items()}
        image_rows = {slot: cross_kv.states for slot, cross_kv in seeing.items()}
        for layer, cache in self._caches.items():
            cache.admit(image_rows if layer.is_cross_attention else rows)
        return logits, loss

    def decode_step(self, tokens: Mapping[int, int]) -> Tensor:
        """The logits after each of these slots' next token."""
        for slot in tokens:
            self._lengths[slot] += 1
        plan = plan_decoding({slot: self._lengths[slot] for slot in tokens})
        cross = self._family.cross_for_decoding({s: self._cross_kvs.get(s) for s in tokens})
        every = torch.arange(len(tokens))
        inputs = PackedBatch(torch.tensor([*tokens.values()]), plan.places, plan, every, every[:0])
        logits: Tensor = self._model(replace(inputs, cross=cross).to(self._device), whole_logits)
        return logits


def _attention(layer: torch.nn.Module) -> Attention:
    assert isinstance(layer.attn, Attention)
    return layer.attn


def greedy_tokens(logits: Tensor) -> list[int]:
    highest, tokens = logits.max(dim=1)
    chosen = torch.where(highest.isfinite(), tokens, -1).tolist()
    if -1 in chosen:
        raise overflow_error()
    return chosen


def overflow_error() -> UserError:
    return UserError(
        "The model's output is not finite, as when its activations overflow fp16. Set "
        "train.precision=bf16 or fp32, or look for damage with `tiletune convert PATH --verify`."
    )


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int = 1
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int = 0

    def choose(self, logits: Tensor, generator: torch.Generator) -> list[int]:
        """Draws on the CPU, so that the ranks of a TP group draw alike."""
        likeliest = greedy_tokens(logits)
        if self.temperature == 0:
            return likeliest
        probabilities = (logits.float() / self.temperature).softmax(dim=1)
        ranked, tokens = probabilities.sort(dim=1, descending=True)
        nucleus = ranked * (ranked.cumsum(dim=1) - ranked < self.top_p)
        picks = torch.multinomial(nucleus.cpu(), 1, generator=generator)
        return tokens.cpu().gather(1, picks).flatten().tolist()


@torch.no_grad()
def generate(
    model: Model,
    prompts: Sequence[Sample],
    normalization: Normalization,
    stop_tokens: Collection[int],
    sampling: Sampling,
    device: torch.device | None = None,  # where the model computes, if its weights lie elsewhere
) -> Generator[dict[int, int], None, None]:
    """For each position, the new token of every unfinished prompt. Stop tokens are included."""
    device = device or model.decoder.norm.scale.device
    slots = DecodeBatch(model, len(prompts), normalization, device)
    generator = torch.Generator().manual_seed(sampling.seed)
    with slots.opened():
        running: Collection[int] = range(len(prompts))
        logits, _ = slots.prefill(dict(enumerate(prompts)))
        for left in reversed(range(sampling.max_new_tokens)):
            chosen = dict(zip(running, sampling.choose(logits, generator), strict=True))
            heartbeat()
            yield chosen
            running = last = {i: token for i, token in chosen.items() if token not in stop_tokens}
            if not (last and left):
                return
            logits = slots.decode_step(last)
