"""Sample packing: a micro-batch's samples lie end to end, and a shared prefix is held once."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from itertools import pairwise
from os.path import commonprefix
from typing import Any, NamedTuple, Protocol, Self, TypeVar, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from tiletune.data.sample import Sample
from tiletune.models.common.attention import VarlenMetadata, varlen_metadata
from tiletune.models.common.kv_cache import DecodeMetadata
from tiletune.models.common.padding import Padding

IGNORE_INDEX = -100

_Node = TypeVar("_Node")


@dataclass(frozen=True)
class PackedBatch:
    input_ids: Tensor  # [tokens]
    position_ids: Tensor  # [tokens]
    attention: VarlenMetadata | DecodeMetadata
    logits_to_keep: Tensor  # the tokens that reach the LM head
    labels: Tensor  # the next token of each of those. Padding has IGNORE_INDEX
    inputs_embeds: Tensor | None = None  # of the input_ids, if they are looked up already
    images: Any = None  # what the family's encoder takes. None skips it
    image_states: Tensor | None = None  # in place of `images`, if they are encoded already
    # [tokens], indices into cat([token embeddings, image states]), if images replace tokens
    embedding_index: Tensor | None = None
    cross: Any = None  # what the family's cross-attention blocks take. None skips them

    def to(self, device: torch.device) -> Self:
        return to_device(self, device)


class TokenIndex(NamedTuple):
    all: Tensor  # each of the sample's tokens' index in the packed batch
    prefix_length: int  # how many leading tokens are a shared prefix, stored with another sample


def pack_text(
    samples: Sequence[Sample],
    position_ids: Callable[[Sample], Tensor],
    padding: Padding | None = None,
) -> PackedBatch:
    """Pack the text, without images. Padding is one more sequence, of at least one token."""
    indices = token_indices(samples)
    input_ids: list[int] = []
    logits_to_keep: list[int] = []
    labels: list[int] = []
    positions = []
    for sample, (_, shared) in zip(samples, indices, strict=True):
        trained = [index for index in range(1, len(sample.tokens)) if sample.supervised[index]]
        logits_to_keep += (len(input_ids) + index - 1 - shared for index in trained)
        labels += (sample.tokens[index] for index in trained)
        input_ids += sample.tokens[shared:]
        positions.append(position_ids(sample)[..., shared:])
    real = total = len(input_ids)
    if padding:
        total = padding.tokens(real + 1)
        ignored = padding.labels(len(labels), total) - len(labels)
        logits_to_keep += [real] * ignored
        labels += [IGNORE_INDEX] * ignored
    return PackedBatch(
        input_ids=F.pad(torch.tensor(input_ids), (0, total - real)),
        position_ids=F.pad(torch.cat(positions, dim=-1), (0, total - real)),
        attention=_self_attention(indices, torch.arange(real, total), padding),
        logits_to_keep=torch.tensor(logits_to_keep, dtype=torch.long),
        labels=torch.tensor(labels, dtype=torch.long),
    )


def _self_attention(
    indices: Sequence[TokenIndex], padding_tokens: Tensor, padding: Padding | None
) -> VarlenMetadata:
    """A shared prefix is gathered into each sequence that has it, so queries and keys align."""
    shared = sum(own.prefix_length for own in indices)
    if padding:
        repeats = padding.repeats(shared) - shared if shared else 0
        tokens = torch.cat([padding_tokens[:1].expand(repeats), padding_tokens])
        indices = [*indices, TokenIndex(tokens, repeats)]
    seqlens = [(len(own.all), len(own.all)) for own in indices]
    if not shared:
        return varlen_metadata(seqlens, causal=True)
    index = torch.cat([own.all for own in indices])
    is_own = torch.cat([torch.arange(len(own.all)) >= own.prefix_length for own in indices])
    output_index = is_own.nonzero()[:, 0]
    return varlen_metadata(
        seqlens, causal=True, query_index=index, key_index=index, output_index=output_index
    )


def with_bidirectional(
    causal: VarlenMetadata, spans: Sequence[tuple[TokenIndex, slice]], padding: Padding | None
) -> VarlenMetadata:
    """Lets the tokens of each span of a sample also see the later tokens of that span.

    No varlen kernel has such a mask. So those tokens attend again, in a second call that is not
    causal, to their sample up to the span's end, and that result replaces the causal one.
    """
    own = [(index.all, span) for index, span in spans if span.start >= index.prefix_length]
    if not own:
        return causal
    queries = [tokens[span] for tokens, span in own]
    keys = [tokens[: span.stop] for tokens, span in own]
    gathered = sum(length for length, _ in causal.seqlens)
    output_index = torch.arange(gathered) if causal.output_index is None else causal.output_index
    replaced = torch.cat(queries)
    output_index = output_index.index_put((replaced,), gathered + torch.arange(len(replaced)))
    if padding:  # as two sequences, so that their cost is a sum and not a product
        last = torch.tensor([len(output_index) - 1])
        totals = (sum(map(len, part)) + 1 for part in (queries, keys))
        more_queries, more_keys = (padding.repeats(total + 1) - total for total in totals)
        queries += last.expand(more_queries), last
        keys += last, last.expand(more_keys)
    second = varlen_metadata(
        list(zip(map(len, queries), map(len, keys), strict=True)),
        causal=False,
        query_index=torch.cat(queries),
        key_index=torch.cat(keys),
    )
    return replace(causal, bidirectional=second, output_index=output_index)


def to_device(node: _Node, device: torch.device) -> _Node:
    return map_tensors(node, lambda tensor: tensor.to(device, non_blocking=True))


def map_tensors(node: _Node, function: Callable[[Tensor], object]) -> _Node:
    mapped: Any = node
    if isinstance(node, Tensor):
        mapped = function(node)
    elif isinstance(node, tuple):
        mapped = tuple(map_tensors(item, function) for item in node)
    elif is_dataclass(node) and not isinstance(node, type):
        changes = {f.name: map_tensors(getattr(node, f.name), function) for f in fields(node)}
        mapped = replace(node, **changes)
    return cast(_Node, mapped)


class Text(Protocol):
    @property
    def tokens(self) -> list[int]: ...

    @property
    def supervised(self) -> list[bool]: ...

    @property
    def contents(self) -> tuple[int | None, ...]:
        """The digests of its images."""


def shared_prefixes(samples: Sequence[Text]) -> Iterator[tuple[int, int, int]]:
    """(sample, source sample, prefix length) among samples with the same images.

    A source's own prefix is yielded before any prefix that is taken from that source.
    """
    alike = defaultdict(list)
    for index, sample in enumerate(samples):
        if sample.contents and None not in sample.contents:
            alike[sample.contents].append(index)
    for group in alike.values():
        # In sorted order, a sample shares its longest prefix with its predecessor.
        for earlier, sample_index in pairwise(sorted(group, key=lambda i: samples[i].tokens)):
            tokens, supervised = samples[sample_index].tokens, samples[sample_index].supervised
            common = len(commonprefix([samples[earlier].tokens, tokens]))  # noqa: RUF071
            # Stop before the first token with a label: on a GPU, a token that the loss reads twice
            # would sum its gradients in a nondeterministic order.
            first_read = [*supervised[1:], True].index(True)
            yield sample_index, earlier, min(common, first_read)


def token_indices(samples: Sequence[Text]) -> list[TokenIndex]:
    """Where each sample's tokens lie in the packed batch, which stores a shared prefix once."""
    prefixes, shared = list(shared_prefixes(samples)), [0] * len(samples)
    for sample_index, _, count in prefixes:
        shared[sample_index] = count
    lengths = [len(sample.tokens) - count for sample, count in zip(samples, shared, strict=True)]
    indices = list(torch.arange(sum(lengths)).split_with_sizes(lengths))
    for sample_index, source, count in prefixes:
        indices[sample_index] = torch.cat([indices[source][:count], indices[sample_index]])
    return list(map(TokenIndex, indices, shared))
