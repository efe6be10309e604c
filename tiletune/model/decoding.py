"""Attention for one new token per sequence: one call, over a cache with a slot for each."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

_SPARE_TOKENS = 256  # the cache is copied once in so many


@dataclass(frozen=True)
class DecodingPlan:
    prompt_rows: Tensor  # [slots, longest] each slot's keys among the prompts' packed ones
    seen: Tensor  # [slots, 1, 1, keys]
    slots: Tensor  # [queries]
    places: Tensor  # [queries] in its slot, of a query's own key


def prompt_rows(rows: Sequence[Tensor]) -> Tensor:
    return pad_sequence(list(rows), batch_first=True)


def plan_decoding(rows: Tensor, lengths: Sequence[int], slots: Sequence[int]) -> DecodingPlan:
    """`lengths` are those of all slots, with any key that is about to be added."""
    ends, chosen = torch.tensor(lengths), torch.tensor(slots)
    seen = torch.arange(max(lengths)) < ends.view(-1, 1, 1, 1)
    return DecodingPlan(rows, seen, chosen, ends[chosen] - 1)


class KVCache:
    def __init__(self) -> None:
        # [rows, kv_heads, head_width] from the prompts, then [slots, kv_heads, room, head_width].
        self.held: Sequence[Tensor] = ()

    def attend(self, queries: Tensor, new: Sequence[Tensor], plan: DecodingPlan) -> Tensor:
        """`new` are the queries' own keys and values, if they have any."""
        count = plan.seen.shape[-1]
        if self.held[0].ndim == 3:
            self.held = [x[plan.prompt_rows].transpose(1, 2) for x in self.held]
        if (missing := count - self.held[0].shape[2]) > 0:
            self.held = [F.pad(x, (0, 0, 0, missing + _SPARE_TOKENS)) for x in self.held]
        for held, added in zip(self.held, new, strict=False):
            held[plan.slots, :, plan.places] = added
        keys, values = (x[:, :, :count] for x in self.held)
        by_slot = queries.new_zeros(len(keys), *queries.shape[1:])
        by_slot[plan.slots] = queries
        # The heads that share a key stand as its queries, since no masked kernel groups heads.
        grouped = by_slot.unflatten(1, (keys.shape[1], -1))
        output = F.scaled_dot_product_attention(grouped, keys, values, plan.seen)
        return output.flatten(1, 2)[plan.slots]
