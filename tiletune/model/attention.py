"""Attention over packed tokens. No call takes a mask, so flash kernels apply."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tiletune.model.attention_plan import AttentionPlan, Call
from tiletune.model.kv_cache import DecodingPlan, KVCache
from tiletune.model.rope import Rotation, rotate

# Flash kernels take head widths in multiples of 8.
_SPARE_CHANNELS = 8


class Attention(nn.Module):
    """Its signature lets it stand in torchtune's transformer layers too.

    Head counts follow from the projections' outputs, so any subset of the heads works.
    """

    def __init__(
        self,
        width: int,
        heads: int,
        kv_heads: int,
        q_norm: nn.Module | None = None,
        k_norm: nn.Module | None = None,
        bias: bool = False,
    ) -> None:
        super().__init__()
        self.head_width = width // heads
        self.q_proj = nn.Linear(width, width, bias=bias)
        self.k_proj = nn.Linear(width, kv_heads * self.head_width, bias=bias)
        self.v_proj = nn.Linear(width, kv_heads * self.head_width, bias=bias)
        self.output_proj = nn.Linear(width, width, bias=bias)
        self.q_norm = q_norm or nn.Identity()
        self.k_norm = k_norm or nn.Identity()
        self.cache: KVCache | None = None

    def forward(
        self,
        x: Tensor,
        y: Tensor | None,
        *,
        mask: AttentionPlan | DecodingPlan,
        input_pos: Rotation | None = None,
    ) -> Tensor:
        """Queries come from x and keys from y, both [rows, width]. Without y, from the cache."""
        queries = self.project_queries(x, input_pos)
        new: Sequence[Tensor] = () if y is None else self.project_keys(y, input_pos)
        if isinstance(mask, DecodingPlan):
            assert self.cache is not None
            attended = self.cache.attend(queries, new, mask)
        else:
            keys, values = new
            attended = attend(queries, keys, values, mask)
            if self.cache:
                self.cache.fresh = new
        output: Tensor = self.output_proj(attended.flatten(1))
        return output

    def project_queries(self, x: Tensor, rotation: Rotation | None) -> Tensor:
        return rotate(self.q_norm(self._heads(self.q_proj(x))), rotation)

    def project_keys(self, y: Tensor, rotation: Rotation | None) -> tuple[Tensor, Tensor]:
        """Keys and values."""
        keys = rotate(self.k_norm(self._heads(self.k_proj(y))), rotation)
        return keys, self._heads(self.v_proj(y))

    def _heads(self, x: Tensor) -> Tensor:
        return torch.unflatten(x, 1, (-1, self.head_width))


def attend(queries: Tensor, keys: Tensor, values: Tensor, plan: AttentionPlan) -> Tensor:
    """All of [rows, heads, head_width]."""
    query_shapes = [(call.problems, sum(call.query_counts)) for call in plan.calls]
    key_shapes = [(call.problems, call.keys) for call in plan.calls]
    outputs = []
    for call, q, k, v in zip(
        plan.calls,
        _stacked(queries, plan.query_rows, query_shapes),
        _stacked(keys, plan.key_rows, key_shapes),
        _stacked(values, plan.key_rows, key_shapes),
        strict=True,
    ):
        by_reader = _run(call, q, k, v, causal=plan.causal)
        # A lone problem's outputs are already in row order, which saves a copy.
        outputs += by_reader if call.problems == 1 else [_joined(by_reader, dim=1)]
    joined = _joined([output.flatten(0, 1) for output in outputs], dim=0)
    return joined if plan.result_rows is None else joined.index_select(0, plan.result_rows)


def _run(call: Call, q: Tensor, k: Tensor, v: Tensor, *, causal: bool) -> list[Tensor]:
    """Each reader's output. All of [problems, tokens, heads, head_width]."""
    head_width = q.shape[-1]
    scale = head_width**-0.5
    if call.log_copies is not None:
        q = _widened(q, q.new_ones(()))
        k = _widened(k, _bias_channels(call.log_copies / scale, k.dtype))
        v = _widened(v, v.new_zeros(()))
    if q.is_cuda and q.dtype != torch.bfloat16 and (group := q.shape[2] // k.shape[2]) > 1:
        # fp32, and fp16 before Ampere, have one fused kernel, which takes no grouped heads.
        k, v = (x.unsqueeze(3).expand(-1, -1, -1, group, -1).flatten(2, 3) for x in (k, v))
    outputs = []
    for queries, seen in zip(_split(q, call.query_counts, dim=1), call.keys_seen, strict=True):
        output = F.scaled_dot_product_attention(
            queries.transpose(1, 2),
            _first(k, seen).transpose(1, 2),
            _first(v, seen).transpose(1, 2),
            is_causal=causal,
            scale=scale,
            enable_gqa=q.shape[2] != k.shape[2],
        )
        outputs.append(output.transpose(1, 2)[..., :head_width])
    return outputs


def _stacked(x: Tensor, rows: Tensor | None, shapes: list[tuple[int, int]]) -> list[Tensor]:
    """[rows, heads, width] -> one [problems, tokens, heads, width] per shape."""
    ordered = x if rows is None else x.index_select(0, rows)
    parts = _split(ordered, [problems * tokens for problems, tokens in shapes], dim=0)
    return [part.unflatten(0, shape) for part, shape in zip(parts, shapes, strict=True)]


# Even with nothing to do, torch's split, cat and slice each copy, in forward or in backward.
def _split(x: Tensor, sizes: Sequence[int], dim: int) -> Sequence[Tensor]:
    return x.split_with_sizes(sizes, dim) if len(sizes) > 1 else [x]


def _joined(parts: list[Tensor], dim: int) -> Tensor:
    return torch.cat(parts, dim) if len(parts) > 1 else parts[0]


def _first(x: Tensor, count: int) -> Tensor:
    return x if count == x.shape[1] else x[:, :count]


def _widened(x: Tensor, channels: Tensor) -> Tensor:
    """Unlike F.pad, cat fills nothing first, and its backward is a view."""
    return torch.cat([x, channels.expand(*x.shape[:-1], _SPARE_CHANNELS)], dim=-1)


def _bias_channels(bias: Tensor, dtype: torch.dtype) -> Tensor:
    """Key channels that sum to `bias`, [problems, keys], for queries that hold ones there.

    Adding log(n) to a key's score weighs it as n copies. Two channels carry the bias, as one
    in bf16 would be off by up to 0.4%.
    """
    coarse = bias.to(dtype)
    pieces = torch.stack([coarse, (bias - coarse).to(dtype)], dim=-1)
    return F.pad(pieces, (0, _SPARE_CHANNELS - 2)).unsqueeze(2)
