"""The model's two passes over a KV cache: the prefill of prompts, and decode steps."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import cast

import torch
from torch import Tensor

from tiletune.cuda_graphs import CudaGraphs
from tiletune.data.sample import Normalization, Sample, distinct_images
from tiletune.distributed.loss_parallel import summed_cross_entropy
from tiletune.distributed.tensor_parallel import whole_logits
from tiletune.inference.request import Request
from tiletune.inference.sampling import Sampling
from tiletune.inference.scheduler import CacheShape
from tiletune.models.common.block import Block
from tiletune.models.common.kv_cache import DecodeMetadata, KVCache, PrefillIndex
from tiletune.models.common.model import Model
from tiletune.models.common.padding import next_power_of_two
from tiletune.models.common.sample_packing import PackedBatch, to_device, token_indices
from tiletune.models.family import CrossKV
from tiletune.models.registry import family_of

_FEWEST_GRAPH_SLOTS, _FEWEST_GRAPH_KEYS = 16, 256  # a smaller graph would replay no faster


@dataclass
class _Slot:
    length: int = 0  # the keys that it holds
    position_id: int = 0  # of its next token
    cross_kv: CrossKV | None = None


class DecodeBatch:
    """Attaches KV caches to the model until `close`. Use it without gradients."""

    def __init__(
        self,
        model: Model,
        shape: CacheShape,
        normalization: Normalization,
        sampling: Sampling,
        device: torch.device,
        graphs: CudaGraphs | None,
    ) -> None:
        self.shape, self._model, self._normalization = shape, model, normalization
        self._sampling, self._device, self._graphs = sampling, device, graphs
        self._family = family_of(model.spec)
        self._slots = [_Slot() for _ in range(shape.slots)]
        self._encoded: tuple[list[int | None], Tensor | None] = [], None
        self._layers = cast(list[Block], list(model.decoder.layers))
        for layer in self._layers:
            keys = shape.cross_keys if layer.is_cross_attention else shape.keys
            layer.attn.cache = KVCache(shape.slots, keys)

    def close(self) -> None:
        if self._graphs:
            self._graphs.release()
        for layer in self._layers:
            layer.attn.cache = None

    def prefill(self, requests: Mapping[int, Request], uniform: Tensor) -> tuple[Tensor, Tensor]:
        """Each slot's first token, as Sampling.choose gives it, and the `scored` samples' loss."""
        samples, sources = self._to_pack(list(requests.values()))
        batch, cross_kvs = self._family.pack_prompts(samples, self._normalization)
        packed = token_indices(samples)
        text, images = dict[int, Tensor](), dict[int, Tensor]()
        for (slot, request), source in zip(requests.items(), sources, strict=True):
            text[slot] = packed[source].all[: len(request.prompt.tokens)]
            if cross_kv := cross_kvs[source]:
                images[slot] = cross_kv.states
            position_id = int(self._family.position_ids(request.prompt).max()) + 1
            self._slots[slot] = _Slot(len(text[slot]), position_id, cross_kv)
        of_text, of_images = (
            to_device(PrefillIndex.of(tokens), self._device) if tokens else None
            for tokens in (text, images)
        )
        for layer in self._layers:
            assert layer.attn.cache
            layer.attn.cache.prefill_index = of_images if layer.is_cross_attention else of_text
        ends = torch.stack([tokens[-1] for tokens in text.values()])
        batch = replace(
            batch,
            images=None,
            image_states=self._encode(samples, batch.images),
            logits_to_keep=torch.cat([ends, batch.logits_to_keep]),
        ).to(self._device)
        loss, uniform = torch.zeros((), device=self._device), to_device(uniform, self._device)

        def loss_head(states: Tensor, head: Tensor) -> Tensor:
            if len(batch.labels):
                loss.add_(summed_cross_entropy(states[len(ends) :], head, batch.labels))
            return whole_logits(states[: len(ends)], head)

        logits = self._model(batch, loss_head)
        return self._sampling.choose(logits, uniform), loss

    def decode(self, last_tokens: Mapping[int, int], uniform: Tensor) -> Tensor:
        """Runs len(uniform) steps for these slots, in rising order, without a wait for the device.

        `uniform` is [steps, slots], and the result [steps, 2, slots].
        """
        active, steps = list(last_tokens), len(uniform)
        keys = max(self._slots[slot].length for slot in active) + steps
        run = {slot: self._slots[slot] for slot in active}
        if self._graphs:  # pad with idle slots and masked keys, so that a few shapes recur
            count = min(
                max(next_power_of_two(active[-1] + 1), _FEWEST_GRAPH_SLOTS), self.shape.slots
            )
            keys = min(max(next_power_of_two(keys), _FEWEST_GRAPH_KEYS), self.shape.keys)
            run = {slot: run.get(slot) or _Slot() for slot in range(count)}
            uniform = torch.zeros(steps, count).index_copy_(1, torch.tensor(active), uniform)
        metadata = DecodeMetadata.of({slot: own.length + 1 for slot, own in run.items()}, keys)
        batch = PackedBatch(
            input_ids=torch.tensor([last_tokens.get(slot, 0) for slot in run]),
            position_ids=torch.tensor([own.position_id for own in run.values()]),
            attention=metadata,
            logits_to_keep=torch.arange(len(run)),
            labels=torch.arange(0),
            cross=self._family.cross_for_decoding({s: own.cross_kv for s, own in run.items()}),
        ).to(self._device)
        first, *later = to_device(uniform, self._device)
        chosen = [self.decode_step(batch, first)]
        for numbers in later:
            assert isinstance(batch.attention, DecodeMetadata)
            batch = replace(
                batch,
                input_ids=chosen[-1][0].long(),
                position_ids=batch.position_ids + 1,
                attention=batch.attention.advanced(),
            )
            chosen.append(self.decode_step(batch, numbers))
        for slot in active:
            self._slots[slot].length += steps
            self._slots[slot].position_id += steps
        if self._graphs:
            return torch.stack(chosen).index_select(
                2, to_device(torch.tensor(active), self._device)
            )
        return torch.stack(chosen)

    def decode_step(self, batch: PackedBatch, uniform: Tensor) -> Tensor:
        """A repeat writes the same keys, so a graph can be checked against an eager pass."""
        inputs = self._model.embed_on_host(batch), uniform
        if self._graphs:
            self._graphs.prepare(self._forward, [inputs])
            if (chosen := self._graphs.replay(inputs)) is not None:
                return chosen.clone()
        return self._forward(inputs)

    def _forward(self, inputs: tuple[PackedBatch, Tensor]) -> Tensor:
        batch, uniform = inputs
        return self._sampling.choose(self._model(batch, whole_logits), uniform)

    def _to_pack(self, requests: Sequence[Request]) -> tuple[list[Sample], list[int]]:
        """The samples to run, and for each prompt the index of the one that it is a prefix of.

        All turns of a conversation thus cost one pass over it.
        """
        samples: list[Sample] = []
        sources = []
        # With cross-attention, text may also see the images that come after it.
        needs_same_images = bool(self._model.decoder.cross_layers())
        for request in reversed(requests):
            if request.scored:
                samples.append(request.scored)
            is_held = bool(samples) and request.prompt.is_prefix_of(samples[-1])
            if not is_held or (
                needs_same_images and request.prompt.contents != samples[-1].contents
            ):
                samples.append(request.prompt)
            sources.append(len(samples) - 1)
        return samples, sources[::-1]

    def _encode(self, samples: Sequence[Sample], images: object) -> Tensor | None:
        """Reuses the last prefill's states, for an image with more questions than one holds."""
        contents = [image.content for image in distinct_images(samples)[0]]
        if contents != self._encoded[0] or None in contents:
            self._encoded = [], None  # free the old states first
            if contents:
                self._encoded = contents, self._model.encode(to_device(images, self._device))
        return self._encoded[1]
