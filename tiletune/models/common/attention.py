"""Attention over packed tokens: its varlen or dense metadata, and the fastest kernel for each."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache, partial
from inspect import signature
from itertools import accumulate, groupby
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from torch.utils.checkpoint import checkpoint

from tiletune.models.common.padding import next_power_of_two

_MIN_SEQUENCES = 32
_MIN_SEQLEN = 512
_FLASH_HEAD_STEP = 8
# Some cards have no backward kernel for a head_dim from 200 to 224.
_FLASH_HEAD_DIMS = frozenset(range(8, 257, _FLASH_HEAD_STEP)) - frozenset(range(193, 225))
# torch 2.11 has no enable_gqa argument, and handles GQA by itself.
_VARLEN_ASKS_FOR_GQA = "enable_gqa" in signature(varlen_attn).parameters
# cuDNN takes up to a second to plan each new shape. Any further shapes use flash attention.
_MAX_CUDNN_SHAPES = 64
_cudnn_shapes: set[torch.Size] = set()


@dataclass(frozen=True)
class VarlenMetadata:
    """Sequence i has the queries from cu_seqlens_q[i] up to cu_seqlens_q[i + 1].

    With fewer queries than keys, the last query has the position of the last key.
    """

    cu_seqlens_q: Tensor  # int32
    cu_seqlens_k: Tensor
    max_seqlen_q: int  # an upper bound, rounded so that most batches of a bucket have the same
    max_seqlen_k: int
    causal: bool
    # Each sequence's (queries, keys) on the host, for the SDPA fallback, which no CUDA graph runs.
    seqlens: tuple[tuple[int, int], ...] = field(compare=False)
    # Gather indices, for sequences that share tokens. None if the tokens are already in order.
    query_index: Tensor | None = None
    key_index: Tensor | None = None
    output_index: Tensor | None = None  # each token's index among the gathered queries
    sliding_window: int | None = None  # a query sees no key this far before it, or farther
    # A second call, for tokens that also see later ones. Its queries follow the first call's.
    bidirectional: "VarlenMetadata | None" = None

    def within(self, sliding_window: int) -> Self:
        second = self.bidirectional and self.bidirectional.within(sliding_window)
        return replace(self, sliding_window=sliding_window, bidirectional=second)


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
    """A loose bound. Thread blocks are launched up to it, but the empty ones exit at once."""
    bound = _MIN_SEQLEN
    while bound < max(lengths):
        bound *= 4
    return min(bound, max(sum(lengths), _MIN_SEQLEN))


def padded_sequences(count: int) -> int:
    """An empty sequence costs next to nothing, so their number can be rounded up generously."""
    return max(next_power_of_two(count), _MIN_SEQUENCES)


@dataclass(frozen=True)
class SequenceGroup:
    """Adjacent sequences of equal length, which run as one dense attention call."""

    sequences: int
    length: int
    # The first `real` tokens attend to the whole sequence. Padding attends only to those.
    real: int
    log_copies: Tensor | None = None  # [length], log of how many equal tokens a key stands for


@dataclass(frozen=True)
class DenseMetadata:
    """For encoders, whose sequences have few lengths."""

    groups: tuple[SequenceGroup, ...]


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    metadata: VarlenMetadata | DenseMetadata,
    scale: float | None = None,
) -> Tensor:
    """q, k, v and the result are [tokens, heads, head_dim]."""
    scale = scale or q.shape[-1] ** -0.5
    if isinstance(metadata, DenseMetadata):
        sizes = [group.sequences * group.length for group in metadata.groups]
        parts = (_split(x, sizes) for x in (q, k, v))
        return _cat(list(map(partial(_dense, scale=scale), metadata.groups, *parts)))
    outputs = [_gathered_call(q, k, v, metadata, scale)]
    if second := metadata.bidirectional:
        call: Callable[..., Tensor] = _gathered_call
        # Each image gathers all the keys before it, so with many images those grow quadratically.
        # Backward then gathers them again, and no layer has to keep them.
        if second.key_index is not None and len(second.key_index) > 2 * len(k):
            call = partial(checkpoint, call, use_reentrant=False, preserve_rng_state=False)
        outputs.append(call(q, k, v, second, scale))
    return _gather(_cat(outputs), metadata.output_index)


def _gathered_call(
    q: Tensor, k: Tensor, v: Tensor, metadata: VarlenMetadata, scale: float
) -> Tensor:
    q = _gather(q, metadata.query_index)
    k, v = _gather(k, metadata.key_index), _gather(v, metadata.key_index)
    is_fused = has_flash_attention(q.device) and suits_flash_attention(q.dtype, q.shape[2])
    return (_varlen if is_fused else _sdpa_fallback)(q, k, v, metadata, scale)


def suits_flash_attention(dtype: torch.dtype, head_dim: int) -> bool:
    return head_dim in _FLASH_HEAD_DIMS and dtype.itemsize == 2


@cache
def has_flash_attention(device: torch.device) -> bool:
    """NVIDIA's cards from Ampere on."""
    if device.type != "cuda" or torch.version.hip:
        return False
    is_built = torch.backends.cuda.is_flash_attention_available()
    return is_built and torch.cuda.get_device_capability(device) >= (8, 0)


def keep_cudnn_for_encoders() -> None:
    """Call at startup. Text has a new shape in every batch, and cuDNN would plan each one."""
    torch.backends.cuda.enable_cudnn_sdp(False)
    _cudnn_shapes.clear()


def _varlen(q: Tensor, k: Tensor, v: Tensor, metadata: VarlenMetadata, scale: float) -> Tensor:
    grouped = {"enable_gqa": q.shape[1] != k.shape[1]} if _VARLEN_ASKS_FOR_GQA else {}
    before = metadata.sliding_window - 1 if metadata.sliding_window else -1  # -1 is no limit
    output = varlen_attn(
        q,
        k,
        v,
        metadata.cu_seqlens_q,
        metadata.cu_seqlens_k,
        metadata.max_seqlen_q,
        metadata.max_seqlen_k,
        scale=scale,
        window_size=(before, 0 if metadata.causal else -1),
        **grouped,  # type: ignore[arg-type]
    )
    assert isinstance(output, Tensor)
    return output


def _sdpa_fallback(
    q: Tensor, k: Tensor, v: Tensor, metadata: VarlenMetadata, scale: float
) -> Tensor:
    """One SDPA call for each run of sequences with equal lengths."""
    if q.is_cuda and (group := q.shape[1] // k.shape[1]) > 1:
        # Without flash attention, the only fused kernel has no GQA, so the KV heads are repeated.
        k, v = (x.unsqueeze(2).expand(-1, -1, group, -1).flatten(1, 2) for x in (k, v))
    runs = [(len(list(same)), *lengths) for lengths, same in groupby(metadata.seqlens)]
    queries = _split(q, [count * length for count, length, _ in runs])
    keys, values = (_split(x, [count * length for count, _, length in runs]) for x in (k, v))
    outputs = []
    for (count, _, _), *own in zip(runs, queries, keys, values, strict=True):
        q, k, v = (torch.unflatten(x, 0, (count, -1)) for x in own)
        mask = _window_mask(q.shape[1], k.shape[1], metadata, q.device)
        causal = metadata.causal and mask is None
        outputs.append(_sdpa(q, k, v, scale, mask, causal).flatten(0, 1))
    return _cat(outputs)


def _window_mask(
    queries: int, keys: int, metadata: VarlenMetadata, device: torch.device
) -> Tensor | None:
    """None if the sliding window hides no key."""
    if not metadata.sliding_window or keys <= metadata.sliding_window:
        return None
    mask = torch.ones(queries, keys, dtype=torch.bool, device=device)
    mask.triu_(keys - queries - metadata.sliding_window + 1)
    return mask.tril_(keys - queries) if metadata.causal else mask


def _dense(group: SequenceGroup, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    q, k, v = (torch.unflatten(x, 0, (group.sequences, group.length)) for x in (q, k, v))
    head_dim = q.shape[-1]
    if group.log_copies is not None:
        q = _append_channels(q, q.new_ones(()))
        k = _append_channels(k, _bias_channels(group.log_copies / scale, k.dtype))
        v = _append_channels(v, v.new_zeros(()))
    with _cudnn_allowed(q):
        if group.real == group.length:
            output = _sdpa(q, k, v, scale)
        else:
            real, padding = _split(q, [group.real, group.length - group.real], dim=1)
            seen = k[:, : group.real], v[:, : group.real]
            outputs = [_sdpa(real, k, v, scale), _sdpa(padding, *seen, scale)]
            output = _cat([own[..., :head_dim] for own in outputs], dim=1)
    return output[..., :head_dim].flatten(0, 1)


def _sdpa(
    q: Tensor, k: Tensor, v: Tensor, scale: float, mask: Tensor | None = None, causal: bool = False
) -> Tensor:
    """q, k, v and the result are [sequences, tokens, heads, head_dim]."""
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    output = F.scaled_dot_product_attention(
        q, k, v, mask, is_causal=causal, scale=scale, enable_gqa=q.shape[1] != k.shape[1]
    )
    return output.transpose(1, 2)


@contextmanager
def _cudnn_allowed(q: Tensor) -> Iterator[None]:
    """Let SDPA choose cuDNN, if this shape is among the first _MAX_CUDNN_SHAPES."""
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    if q.is_cuda and len(_cudnn_shapes) < _MAX_CUDNN_SHAPES:
        _cudnn_shapes.add(q.shape)
    torch.backends.cuda.enable_cudnn_sdp(q.shape in _cudnn_shapes)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)


def _gather(x: Tensor, index: Tensor | None) -> Tensor:
    return x if index is None else x.index_select(0, index)


# Even with one part, torch's split and cat each copy, in forward or in backward.
def _split(x: Tensor, sizes: Sequence[int], dim: int = 0) -> Sequence[Tensor]:
    return x.split_with_sizes(sizes, dim) if len(sizes) > 1 else [x]


def _cat(parts: list[Tensor], dim: int = 0) -> Tensor:
    return torch.cat(parts, dim) if len(parts) > 1 else parts[0]


def _append_channels(x: Tensor, channels: Tensor) -> Tensor:
    """Unlike F.pad, cat fills nothing first, and its backward is a view."""
    return torch.cat([x, channels.expand(*x.shape[:-1], _FLASH_HEAD_STEP)], dim=-1)


def _bias_channels(bias: Tensor, dtype: torch.dtype) -> Tensor:
    """Key channels that sum to `bias`, [keys], for queries that hold ones there.

    Adding log(n) to a key's score weighs it as n copies. Two channels carry the bias, as one
    in bf16 would be off by up to 0.4%.
    """
    coarse = bias.to(dtype)
    pieces = torch.stack([coarse, (bias - coarse).to(dtype)], dim=-1)
    return F.pad(pieces, (0, _FLASH_HEAD_STEP - 2)).unsqueeze(1)
