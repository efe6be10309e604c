"""The model's input: samples packed end to end, with no padding between them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from itertools import accumulate
from typing import Any, Self, TypeVar, cast

import torch
from torch import Tensor

from checkpoint.spec import ModelSpec
from tiletune.data.processing.sample import Sample, TiledImage
from tiletune.families.mllama.image_inputs import ImageInputs, ImageRows, Normalization, pack_images
from tiletune.model.attention_plan import AttentionPlan, Problem, plan_attention

_Node = TypeVar("_Node")


@dataclass(frozen=True)
class RowChoice:
    """The text rows that a module adds to. With none, it runs on stand-ins and adds nothing."""

    rows: Tensor
    real: bool

    @classmethod
    def of(cls, parts: Sequence[Tensor]) -> Self:
        # Two stand-ins, because torch.compile would make another graph for a single row.
        return cls(torch.cat(list(parts)) if parts else torch.tensor([0, 0]), real=bool(parts))

    def take(self, x: Tensor) -> Tensor:
        return x.index_select(0, self.rows)

    def add(self, x: Tensor, update: Tensor) -> Tensor:
        return x.index_add(0, self.rows, update if self.real else update * 0)


@dataclass(frozen=True)
class CrossInputs:
    attention: AttentionPlan  # its queries are the attending rows alone
    attending: RowChoice
    seeing_image: RowChoice  # which get the MLP too


@dataclass(frozen=True)
class Inputs:
    tokens: Tensor  # [rows]
    positions: Tensor  # [rows]
    attention: AttentionPlan
    images: ImageInputs | None  # None skips the encoder
    cross: CrossInputs | None  # None skips the cross layers
    read_rows: Tensor  # the rows that reach the LM head
    labels: Tensor  # the next token of each of those

    def to(self, device: torch.device) -> Self:
        return map_tensors(self, lambda tensor: tensor.to(device, non_blocking=True))

    def pin_memory(self) -> Self:
        return map_tensors(self, Tensor.pin_memory)


def pack_samples(
    samples: Sequence[Sample],
    spec: ModelSpec,
    normalization: Normalization,
    *,
    force_encoder: bool = False,
) -> tuple[Inputs, list[list[ImageRows]]]:
    """The inputs, and where each sample's images lie among the encoder's rows.

    With `force_encoder`, samples without images still run every module, on a blank image that
    adds nothing. Ranks that share weights must all run the same ones.
    """
    lengths = [len(sample.tokens) for sample in samples]
    rows = torch.arange(sum(lengths)).split(lengths)
    tokens = torch.tensor([token for sample in samples for token in sample.tokens])
    predicts = [flag for sample in samples for flag in (*sample.supervised[1:], False)]
    read_rows = torch.tensor(predicts).nonzero().flatten()

    images = [image for sample in samples for image in sample.images]
    image_inputs, cross = None, None
    located: list[list[ImageRows]] = [[] for _ in samples]
    if images or force_encoder:
        image_inputs, flat = pack_images(images or [_blank_image(spec)], spec, normalization)
        ends = accumulate(len(sample.images) for sample in samples)
        located = [flat[end - len(s.images) : end] for s, end in zip(samples, ends, strict=True)]
        spans = [
            (sample_rows[start:stop], [sample_images[i] for i in seen], sample_images)
            for sample, sample_rows, sample_images in zip(samples, rows, located, strict=True)
            for start, stop, seen in visible_images(sample.tokens, spec.image_token_id)
        ]
        cross = plan_cross_attention(spans, image_inputs.visible_rows, spec)

    problems = [Problem(sample_rows, ((sample_rows, len(sample_rows)),)) for sample_rows in rows]
    inputs = Inputs(
        tokens=tokens,
        positions=torch.cat([torch.arange(length) for length in lengths]),
        attention=plan_attention(problems, len(tokens), len(tokens), causal=True),
        images=image_inputs,
        cross=cross,
        read_rows=read_rows,
        labels=tokens[read_rows + 1],
    )
    return inputs, located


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


def plan_cross_attention(
    spans: Sequence[tuple[Tensor, Sequence[ImageRows], Sequence[ImageRows]]],
    image_rows: int,
    spec: ModelSpec,
) -> CrossInputs:
    """Each span is (text rows, the images they see, all the images of their sample)."""
    attending, seeing_image, problems = [], [], []
    count = 0
    for rows, seen, sample_images in spans:
        queries = torch.arange(count, count + len(rows))
        if seen:
            keys = torch.cat([image.real for image in seen])
            problems.append(Problem(keys, ((queries, len(keys)),)))
            seeing_image.append(rows)
        elif sample_images and spec.numerics == "transformers":
            problems.append(_attend_to_every_tile(queries, sample_images))
        else:
            continue
        attending.append(rows)
        count += len(rows)
    chosen = RowChoice.of(attending)
    if not problems:
        first_row = torch.zeros(1, dtype=torch.long)
        problems.append(Problem(first_row, ((first_row, 1),)))
    attention = plan_attention(problems, len(chosen.rows), image_rows)
    return CrossInputs(attention, chosen, RowChoice.of(seeing_image))


def _attend_to_every_tile(rows: Tensor, images: Sequence[ImageRows]) -> Problem:
    parts = [
        part
        for image in images
        for part in ((image.real, 1), (image.padding, image.padding_copies))
    ]
    keys = torch.cat([tokens for tokens, _ in parts])
    copies = torch.cat([torch.full_like(tokens, count) for tokens, count in parts])
    return Problem(keys, ((rows, len(keys)),), copies)


def _blank_image(spec: ModelSpec) -> TiledImage:
    side = spec.vision.tile_size
    return TiledImage(torch.zeros(1, 3, side, side, dtype=torch.uint8), rows=1, columns=1)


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
