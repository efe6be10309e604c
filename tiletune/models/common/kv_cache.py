"""The KV cache for decoding. Each sequence has a slot, and all slots attend in one call."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class DecodeMetadata:
    slots: Tensor  # [queries], in rising order
    cache_position: Tensor  # [queries], where in its slot each new key is written
    mask: Tensor  # [slots up to the last one in use, 1, 1, keys]

    @classmethod
    def of(cls, lengths: Mapping[int, int], keys: int) -> Self:
        """`lengths` maps each slot to its number of keys, including the one being added."""
        # A slot without a query sees one key, so that its softmax is finite.
        ends = torch.tensor([lengths.get(slot, 1) for slot in range(max(lengths) + 1)])
        slots = torch.tensor(list(lengths))
        return cls(slots, ends[slots] - 1, torch.arange(keys) < ends.view(-1, 1, 1, 1))

    def advanced(self) -> Self:
        """For the next token. It is computed on the device, so the host does not wait."""
        mask = F.pad(self.mask[..., :-1], (1, 0), value=True)
        return replace(self, cache_position=self.cache_position + 1, mask=mask)

    def within(self, sliding_window: int) -> Self:
        if self.mask.shape[-1] <= sliding_window:
            return self
        # A key has left the window if the slot also holds the key `sliding_window` places later.
        has_left = F.pad(self.mask[..., sliding_window:], (0, sliding_window))
        return replace(self, mask=self.mask ^ has_left)


@dataclass(frozen=True)
class PrefillIndex:
    """Where a prefill's keys go: packed token `tokens[i]` to `positions[i]` of slot `slots[i]`."""

    refilled: Tensor  # each of the slots, once
    slots: Tensor
    positions: Tensor
    tokens: Tensor

    @classmethod
    def of(cls, tokens_by_slot: Mapping[int, Tensor]) -> Self:
        refilled, tokens = torch.tensor(list(tokens_by_slot)), list(tokens_by_slot.values())
        slots = refilled.repeat_interleave(torch.tensor(list(map(len, tokens))))
        positions = torch.cat([torch.arange(len(own)) for own in tokens])
        return cls(refilled, slots, positions, torch.cat(tokens))


class KVCache:
    """One layer's cache. Its shapes and addresses never change, as a CUDA graph requires."""

    def __init__(self, slots: int, capacity: int) -> None:
        self._slots, self._capacity = slots, capacity
        self.tensors: Sequence[Tensor] = ()  # keys, values: [slots, kv_heads, capacity, head_dim]
        self.prefill_index: PrefillIndex | None = None  # set before each prefill

    def store(self, new: Sequence[Tensor]) -> None:
        """Takes a prefill's keys and values, each [packed tokens, kv_heads, head_dim]."""
        if (index := self.prefill_index) is None:
            return
        self.tensors = self.tensors or [
            x.new_zeros(self._slots, x.shape[1], self._capacity, x.shape[2]) for x in new
        ]
        for cached, packed in zip(self.tensors, new, strict=True):
            # The mask adds -inf, which would not hide an inf left by the slot's last sequence.
            cached.index_fill_(0, index.refilled, 0)
            cached[index.slots, :, index.positions] = packed.index_select(0, index.tokens)

    def attend(
        self, queries: Tensor, new: Sequence[Tensor], metadata: DecodeMetadata, scale: float | None
    ) -> Tensor:
        """`new` holds the new tokens' keys and values. It is empty in cross-attention."""
        slots, _, _, length = metadata.mask.shape
        for cached, added in zip(self.tensors, new, strict=False):
            cached[metadata.slots, :, metadata.cache_position] = added
        keys, values = (x[:slots, :, :length] for x in self.tensors)
        if has_gaps := len(queries) < slots:
            padded = queries.new_zeros(slots, *queries.shape[1:])
            queries = padded.index_copy_(0, metadata.slots, queries)
        # No masked kernel has GQA, so the query heads of one KV head act as its sequence dim.
        grouped = queries.unflatten(1, (keys.shape[1], -1))
        output = F.scaled_dot_product_attention(grouped, keys, values, metadata.mask, scale=scale)
        output = output.flatten(1, 2)
        return output.index_select(0, metadata.slots) if has_gaps else output
