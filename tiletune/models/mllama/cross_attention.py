"""Mllama's cross-attention mask for packed samples, as varlen metadata."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from tiletune.data.sample import Sample
from tiletune.models.common.attention import VarlenMetadata, varlen_metadata
from tiletune.models.common.flops import decoder_layer_weights
from tiletune.models.common.kv_cache import DecodeMetadata
from tiletune.models.common.padding import Padding
from tiletune.models.common.sample_packing import token_indices
from tiletune.models.family import CrossKV
from tiletune.models.mllama.config import MllamaSpec
from tiletune.models.mllama.images import ImageTokens


@dataclass(frozen=True)
class CrossInputs:
    """Covers the leading len(attends) tokens. Cross-attention blocks leave the rest unchanged."""

    attention: VarlenMetadata | DecodeMetadata
    attends: Tensor  # [tokens, 1] whether attention's output is added
    sees_image: Tensor  # [tokens, 1] whether the MLP's output is added too


class _Span(NamedTuple):
    """Neighbouring tokens that read the same image states, or none."""

    tokens: int
    cross_kv: CrossKV | None


def cross_inputs(
    samples: Sequence[Sample],
    images: Sequence[Sequence[ImageTokens]],  # of each sample
    spec: MllamaSpec,
    padding: Padding | None,
    tokens: int,  # of the batch, with its padding
) -> CrossInputs:
    spans = [
        _Span(stop - max(start, packed.prefix_length), _cross_kv(seen, own, spec))
        for sample, packed, own in zip(samples, token_indices(samples), images, strict=True)
        for start, stop, seen in visible_images(sample.tokens, spec.image_token_id)
        if stop > packed.prefix_length
    ]
    while len(spans) > 1 and spans[-1].cross_kv is None:
        spans.pop()
    queries, keys = _sequences(spans)
    if padding:
        real_tokens, real_keys = sum(map(len, queries)), sum(map(len, keys))
        layers = max(len(spec.text.cross_layers), 1)
        padded_tokens = min(padding.tokens(real_tokens + 1, layers), tokens)
        # A key's cost is estimated as its projection, which also bounds its memory.
        kv_weights, _ = decoder_layer_weights(spec.text)
        extra_keys = padding.size(real_keys + 1, 2 * layers * kv_weights) - real_keys
        spans.append(_Span(padded_tokens - real_tokens, None))
        queries.append(list(range(real_tokens, padded_tokens)))
        keys.append(torch.arange(extra_keys) % spec.vision.tokens_per_tile)
    order = torch.tensor([token for own in queries for token in own])
    is_in_order = torch.equal(order, torch.arange(len(order)))
    attention = varlen_metadata(
        list(zip(map(len, queries), map(len, keys), strict=True)),
        causal=False,
        query_index=None if is_in_order else order,
        key_index=torch.cat(keys),
        output_index=None if is_in_order else order.argsort(),
    )
    return CrossInputs(attention, *_masks(spans))


def visible_images(tokens: Sequence[int], image_token: int) -> Iterator[tuple[int, int, range]]:
    """Cut the text into (start, stop, images seen).

    An image is seen from its token to the next image's. Adjacent images are seen together.
    """
    start, seen = 0, range(0)
    for position, token in enumerate(tokens):
        if token == image_token:
            if position:
                yield start, position, seen
            adjacent = position > 0 and tokens[position - 1] == image_token
            start, seen = position, range(seen.start if adjacent else seen.stop, seen.stop + 1)
    yield start, len(tokens), seen


def cross_kv_of(prompt: Sample, images: Sequence[ImageTokens], spec: MllamaSpec) -> CrossKV | None:
    """The image states that generated tokens attend to: those of the prompt's last token."""
    *_, (_, _, last) = visible_images(prompt.tokens, spec.image_token_id)
    return _cross_kv(last, images, spec)


def plan_cross_decoding(cross_kvs: Mapping[int, CrossKV | None]) -> CrossInputs | None:
    """Cross-attention inputs for a decode step, with one token per slot in the mapping's order."""
    if not any(cross_kvs.values()):
        return None
    lengths = {slot: len(kv.states) if kv else 1 for slot, kv in cross_kvs.items()}
    metadata = DecodeMetadata.of(lengths, max(lengths.values()))
    return CrossInputs(metadata, *_masks([_Span(1, s) for s in cross_kvs.values()]))


def _cross_kv(seen: range, images: Sequence[ImageTokens], spec: MllamaSpec) -> CrossKV | None:
    """The image states that text attends to, when the images `seen` are visible to it."""
    if seen and spec.switches.masks_images:
        return CrossKV(torch.cat([images[index].real for index in seen]), sees_image=True)
    if images and (spec.switches.early_text_sees_tiles or not spec.switches.masks_images):
        parts = [(image.real, image.padding.repeat(image.padding_copies)) for image in images]
        every_tile = torch.cat([part for pair in parts for part in pair])
        return CrossKV(every_tile, sees_image=not spec.switches.masks_images)
    return None


def _sequences(spans: Sequence[_Span]) -> tuple[list[list[int]], list[Tensor]]:
    """Each sequence's tokens, and its keys. Spans with the same keys are one sequence."""
    queries: dict[bytes, list[int]] = {}
    keys: dict[bytes, Tensor] = {}
    start = 0
    for tokens, cross_kv in spans:
        # Tokens that attend to nothing are given the first state, and their result is dropped.
        own = cross_kv.states if cross_kv else torch.zeros(1, dtype=torch.long)
        name = own.numpy().tobytes()
        keys.setdefault(name, own)
        queries.setdefault(name, []).extend(range(start, start + tokens))
        start += tokens
    return list(queries.values()), list(keys.values())


def _masks(spans: Sequence[_Span]) -> tuple[Tensor, Tensor]:
    flags = [(bool(s.cross_kv), bool(s.cross_kv and s.cross_kv.sees_image)) for s in spans]
    by_token = torch.tensor(flags).repeat_interleave(torch.tensor([s.tokens for s in spans]), dim=0)
    return by_token[:, :1].clone(), by_token[:, 1:].clone()
