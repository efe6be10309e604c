"""The model's input: samples packed end to end, with no padding between them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any, Self, TypeVar, cast

import torch
from torch import Tensor

from tiletune.data.processing.sample import Sample
from tiletune.model.attention_plan import AttentionPlan, Problem, plan_attention
from tiletune.model.kv_cache import DecodingPlan
from tiletune.model.prefixes import sample_rows

_Node = TypeVar("_Node")


@dataclass(frozen=True)
class Inputs:
    tokens: Tensor  # [rows]
    positions: Tensor  # [rows]
    attention: AttentionPlan | DecodingPlan
    read_rows: Tensor  # the rows that reach the LM head
    labels: Tensor  # the next token of each of those
    images: Any = None  # what the family's encoder takes. None skips it
    image_states: Tensor | None = None  # in place of `images`, if they are encoded already
    image_rows: Tensor | None = None  # the rows that image states stand in
    image_sources: Tensor | None = None  # the state in each of those
    cross: Any = None  # what the family's cross layers take. None skips them

    def to(self, device: torch.device) -> Self:
        return map_tensors(self, lambda tensor: tensor.to(device, non_blocking=True))

    def pin_memory(self) -> Self:
        return map_tensors(self, Tensor.pin_memory)


def pack_text(samples: Sequence[Sample]) -> Inputs:
    """All but the images."""
    rows = sample_rows(samples)
    tokens: list[int] = []
    read_rows: list[int] = []
    labels: list[int] = []
    for sample, (_, borrowed) in zip(samples, rows, strict=True):
        trained = [
            position for position in range(1, len(sample.tokens)) if sample.supervised[position]
        ]
        read_rows += (len(tokens) + position - 1 - borrowed for position in trained)
        labels += (sample.tokens[position] for position in trained)
        tokens += sample.tokens[borrowed:]
    # Borrowed rows ask again, which keeps each problem square and so free of a mask.
    problems = [Problem(own.all, ((own.all, len(own.all)),)) for own in rows]
    return Inputs(
        tokens=torch.tensor(tokens),
        positions=torch.cat([torch.arange(own.borrowed, len(own.all)) for own in rows]),
        attention=plan_attention(problems, len(tokens), len(tokens), causal=True),
        read_rows=torch.tensor(read_rows, dtype=torch.long),
        labels=torch.tensor(labels, dtype=torch.long),
    )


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
