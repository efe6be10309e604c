"""The KV cache for decoding. Each sequence has a slot, and all slots attend in one call."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

_SPARE_TOKENS = 256  # the cache grows by this many extra tokens, so it is rarely copied


@dataclass(frozen=True)
class DecodingPlan:
    seen: Tensor  # attention mask, [slots up to the last one in use, 1, 1, keys]
    slots: Tensor  # [queries]
    places: Tensor  # [queries], the position in its slot at which each new key is written


def plan_decoding(lengths: Mapping[int, int]) -> DecodingPlan:
    """`lengths` maps each active slot to its number of keys, including the one being added."""
    # A slot with no query sees one key, so that its softmax is finite.
    ends = torch.tensor([lengths.get(slot, 1) for slot in range(max(lengths) + 1)])
    seen = torch.arange(max(lengths.values())) < ends.view(-1, 1, 1, 1)
    slots = torch.tensor(list(lengths))
    return DecodingPlan(seen, slots, ends[slots] - 1)


class KVCache:
    def __init__(self, slots: int) -> None:
        self._slots = slots
        self.held: Sequence[Tensor] = ()  # keys and values, [slots, kv_heads, capacity, head_dim]
        self.fresh: Sequence[Tensor] = ()  # those of the last prefill, [tokens, kv_heads, head_dim]

    def admit(self, indices: Mapping[int, Tensor]) -> None:
        """Fill each slot with the keys and values of the last prefill at these token indices."""
        fresh, self.fresh = self.fresh, ()
        if not indices:
            return
        self.held = self.held or [
            x.new_zeros(self._slots, x.shape[1], 0, x.shape[2]) for x in fresh
        ]
        self._make_room(max(map(len, indices.values())))
        for held, new in zip(self.held, fresh, strict=True):
            for slot, own in indices.items():
                held[slot, :, : len(own)] = new[own].transpose(0, 1)
                # The mask adds -inf, which would not hide an inf left by the slot's last sequence.
                held[slot, :, len(own) :] = 0

    def attend(self, queries: Tensor, new: Sequence[Tensor], plan: DecodingPlan) -> Tensor:
        """`new` holds the new tokens' keys and values. It is empty in cross-attention."""
        slots, _, _, count = plan.seen.shape
        self._make_room(count)
        for held, added in zip(self.held, new, strict=False):
            held[plan.slots, :, plan.places] = added
        keys, values = (x[:slots, :, :count] for x in self.held)
        by_slot = queries.new_zeros(slots, *queries.shape[1:])
        by_slot[plan.slots] = queries
        # No masked kernel has GQA, so the query heads of one KV head act as its sequence dim.
        grouped = by_slot.unflatten(1, (keys.shape[1], -1))
        output = F.scaled_dot_product_attention(grouped, keys, values, plan.seen)
        return output.flatten(1, 2)[plan.slots]

    def _make_room(self, tokens: int) -> None:
        if (missing := tokens - self.held[0].shape[2]) > 0:
            self.held = [F.pad(x, (0, 0, 0, missing + _SPARE_TOKENS)) for x in self.held]
