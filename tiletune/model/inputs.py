"""The model's input: samples packed end to end, with no padding between them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any, Self, TypeVar, cast

import torch
from torch import Tensor

from tiletune.data.processing.sample import Sample
from tiletune.model.attention_plan import AttentionPlan, Problem, plan_attention
from tiletune.model.decoding import DecodingPlan

_Node = TypeVar("_Node")


@dataclass(frozen=True)
class Inputs:
    tokens: Tensor  # [rows]
    positions: Tensor  # [rows]
    attention: AttentionPlan | DecodingPlan
    read_rows: Tensor  # the rows that reach the LM head
    labels: Tensor  # the next token of each of those
    images: Any = None  # what the family's encoder takes. None skips it
    image_rows: Tensor | None = None  # the rows that the first image states stand in
    cross: Any = None  # what the family's cross layers take. None skips them

    def to(self, device: torch.device) -> Self:
        return map_tensors(self, lambda tensor: tensor.to(device, non_blocking=True))

    def pin_memory(self) -> Self:
        return map_tensors(self, Tensor.pin_memory)


def pack_text(samples: Sequence[Sample]) -> Inputs:
    """All but the images."""
    rows = sample_rows(samples)
    tokens = torch.tensor([token for sample in samples for token in sample.tokens])
    predicts = [flag for sample in samples for flag in (*sample.supervised[1:], False)]
    read_rows = torch.tensor(predicts).nonzero().flatten()
    problems = [Problem(own, ((own, len(own)),)) for own in rows]
    return Inputs(
        tokens=tokens,
        positions=torch.cat([torch.arange(len(own)) for own in rows]),
        attention=plan_attention(problems, len(tokens), len(tokens), causal=True),
        read_rows=read_rows,
        labels=tokens[read_rows + 1],
    )


def sample_rows(samples: Sequence[Sample]) -> Sequence[Tensor]:
    lengths = [len(sample.tokens) for sample in samples]
    return torch.arange(sum(lengths)).split_with_sizes(lengths)


def map_tensors(node: _Node, function: Callable[[Tensor], Tensor]) -> _Node:
    mapped: Any = node
    if isinstance(node, Tensor):
        mapped = function(node)
    elif isinstance(node, tuple):
        mapped = tuple(map_tensors(item, function) for item in node)
    elif is_dataclass(node) and not isinstance(node, type):
        changes = {f.name: map_tensors(getattr(node, f.name), function) for f in fields(node)}
        mapped = replace(node, **changes)
    return cast(_Node, mapped)
