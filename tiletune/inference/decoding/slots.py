"""A batch of replies in the making, whose slots are filled again as replies end."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor

from tiletune.data.processing.sample import Normalization, Sample
from tiletune.families import architecture_of
from tiletune.families.architecture import Sight
from tiletune.model.attention import Attention
from tiletune.model.kv_cache import KVCache, plan_decoding
from tiletune.model.packed_batch import PackedBatch
from tiletune.model.prefixes import sample_rows
from tiletune.model.whole import Model
from tiletune.parallel.loss import summed_cross_entropy
from tiletune.parallel.tensor_parallel import whole_logits


class Slots:
    """For use within `opened()`, and with no gradients."""

    def __init__(
        self, model: Model, count: int, normalization: Normalization, device: torch.device
    ) -> None:
        self._model, self._normalization, self._device = model, normalization, device
        self._architecture = architecture_of(model.spec)
        self._caches = {layer: KVCache(count) for layer in model.decoder.layers}
        self._lengths: dict[int, int] = {}
        self._sights: dict[int, Sight] = {}  # of the slots that read images through cross layers

    @contextmanager
    def opened(self) -> Iterator[None]:
        for layer, cache in self._caches.items():
            _attention(layer).cache = cache
        try:
            yield
        finally:
            for layer in self._caches:
                _attention(layer).cache = None

    def start(
        self,
        prompts: Mapping[int, Sample],
        scored: Sequence[Sample] = (),
        image_states: Callable[[Sequence[Sample]], Tensor | None] | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The logits after each slot's prompt, and from the same pass the summed loss of `scored`.

        `image_states` stands in for the encoder.
        """
        samples = [*prompts.values(), *scored]
        inputs, sights = self._architecture.pack_prompts(samples, self._normalization)
        rows = {slot: own.all for slot, own in zip(prompts, sample_rows(samples), strict=False)}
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
        seeing = {slot: sight for slot, sight in zip(prompts, sights, strict=False) if sight}
        self._sights = {s: sight for s, sight in self._sights.items() if s not in prompts} | seeing
        self._lengths |= {slot: len(own) for slot, own in rows.items()}
        image_rows = {slot: sight.states for slot, sight in seeing.items()}
        for layer, cache in self._caches.items():
            cache.admit(image_rows if layer.is_cross_attention else rows)
        return logits, loss

    def advance(self, tokens: Mapping[int, int]) -> Tensor:
        """The logits after each of these slots' next token."""
        for slot in tokens:
            self._lengths[slot] += 1
        plan = plan_decoding({slot: self._lengths[slot] for slot in tokens})
        cross = self._architecture.cross_for_decoding({s: self._sights.get(s) for s in tokens})
        every = torch.arange(len(tokens))
        inputs = PackedBatch(torch.tensor([*tokens.values()]), plan.places, plan, every, every[:0])
        logits: Tensor = self._model(replace(inputs, cross=cross).to(self._device), whole_logits)
        return logits


def _attention(layer: torch.nn.Module) -> Attention:
    assert isinstance(layer.attn, Attention)
    return layer.attn
