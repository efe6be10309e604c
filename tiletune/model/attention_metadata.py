"""Which of the packed tokens attend to which, in forms that fused kernels take without a mask."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate

import torch
from torch import Tensor

from tiletune.model.padding import next_power_of_two

_MIN_SEQUENCES = 32
_MIN_SEQLEN = 512


@dataclass(frozen=True)
class VarlenMetadata:
    """For text. Sequence i has the queries from cu_seqlens_q[i] up to cu_seqlens_q[i + 1]."""

    cu_seqlens_q: Tensor  # int32
    cu_seqlens_k: Tensor
    max_seqlen_q: int  # an upper bound, rounded so that most batches of a bucket have the same
    max_seqlen_k: int
    causal: bool
    # Each sequence's (queries, keys) again, for the plain path. No CUDA graph runs that path.
    seqlens: tuple[tuple[int, int], ...] = field(compare=False)
    # Where sequences share tokens, these gather them. None if the tokens lie in order.
    query_index: Tensor | None = None
    key_index: Tensor | None = None
    output_index: Tensor | None = None  # each token's place among the gathered queries


def varlen_metadata(
    seqlens: Sequence[tuple[int, int]],
    *,
    causal: bool,
    query_index: Tensor | None = None,
    key_index: Tensor | None = None,
    output_index: Tensor | None = None,
) -> VarlenMetadata:
    """The sequences must cover every query and key: a kernel leaves the others uninitialized."""
    empty = [(0, 0)] * (padded_sequences(len(seqlens)) - len(seqlens))
    cu_q, cu_k = ([0, *accumulate(lengths)] for lengths in zip(*seqlens, *empty, strict=True))
    return VarlenMetadata(
        torch.tensor(cu_q, dtype=torch.int32),
        torch.tensor(cu_k, dtype=torch.int32),
        _max_seqlen([queries for queries, _ in seqlens]),
        _max_seqlen([keys for _, keys in seqlens]),
        causal,
        tuple(seqlens),
        query_index,
        key_index,
        output_index,
    )


def _max_seqlen(lengths: Sequence[int]) -> int:
    """A kernel launches blocks for so many tokens in every sequence. The empty ones end at once."""
    bound = _MIN_SEQLEN
    while bound < max(lengths):
        bound *= 4
    return min(bound, max(sum(lengths), _MIN_SEQLEN))


def padded_sequences(count: int) -> int:
    """An empty sequence costs next to nothing, so their number can be rounded up generously."""
    return max(next_power_of_two(count), _MIN_SEQUENCES)


@dataclass(frozen=True)
class SequenceGroup:
    """Neighbouring sequences of one length, which an encoder attends to as one batch."""

    sequences: int
    length: int
    # A sequence's first so many tokens see all of it. The others, its padding, see only those.
    real: int
    log_copies: Tensor | None = None  # [length] of how many identical tokens each key stands for


@dataclass(frozen=True)
class DenseMetadata:
    """For encoders, whose sequences have few lengths."""

    groups: tuple[SequenceGroup, ...]
