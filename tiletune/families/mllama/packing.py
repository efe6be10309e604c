"""Which text sees which image, for samples packed end to end."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from checkpoint.families.mllama.spec import (
    MllamaSpec,
)
from tiletune.data.processing.sample import Normalization, Sample, TiledImage, distinct_images
from tiletune.families.architecture import Sight
from tiletune.families.mllama.image_inputs import ImageRows, pack_images
from tiletune.model.attention_plan import AttentionPlan, Problem, plan_attention
from tiletune.model.inputs import Inputs, pack_text
from tiletune.model.kv_cache import DecodingPlan, plan_decoding
from tiletune.model.prefixes import sample_rows

# Text rows, the images that they see, and all the images of their sample.
Span = tuple[Tensor, Sequence[ImageRows], Sequence[ImageRows]]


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
    attention: AttentionPlan | DecodingPlan  # its queries are the attending rows alone
    attending: RowChoice
    seeing_image: RowChoice  # which get the MLP too


def pack_samples(
    samples: Sequence[Sample],
    spec: MllamaSpec,
    normalization: Normalization,
    *,
    force_encoder: bool = False,
) -> tuple[Inputs, list[list[ImageRows]]]:
    """The inputs, and where each sample's images lie among the encoder's rows."""
    images, shown = distinct_images(samples)
    if not images and not force_encoder:
        return pack_text(samples), [[] for _ in samples]
    blank = TiledImage.blank(spec.vision.tile_size)
    image_inputs, flat = pack_images(images or [blank], spec, normalization)
    located = [[flat[image] for image in own] for own in shown]
    spans = [
        (
            rows.all[max(start, rows.borrowed) : stop],
            [sample_images[i] for i in seen],
            sample_images,
        )
        for sample, rows, sample_images in zip(samples, sample_rows(samples), located, strict=True)
        for start, stop, seen in visible_images(sample.tokens, spec.image_token_id)
        if stop > rows.borrowed
    ]
    cross = plan_cross_attention(spans, image_inputs.visible_rows, spec)
    return replace(pack_text(samples), images=image_inputs, cross=cross), located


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


def plan_cross_attention(spans: Sequence[Span], image_rows: int, spec: MllamaSpec) -> CrossInputs:
    problems, attending, seeing_image = _cross_problems(spans, spec)
    chosen = RowChoice.of(attending)
    if not problems:
        first_row = torch.zeros(1, dtype=torch.long)
        problems.append(Problem(first_row, ((first_row, 1),)))
    attention = plan_attention(problems, len(chosen.rows), image_rows)
    return CrossInputs(attention, chosen, RowChoice.of(seeing_image))


def sight_of(prompt: Sample, images: Sequence[ImageRows], spec: MllamaSpec) -> Sight | None:
    """New tokens see what the prompt's last one does."""
    *_, (_, _, last) = visible_images(prompt.tokens, spec.image_token_id)
    span = torch.arange(1), [images[index] for index in last], images
    problems, _, seeing_image = _cross_problems([span], spec)
    if not problems:
        return None
    keys, copies = problems[0].keys, problems[0].copies
    return Sight(keys if copies is None else keys.repeat_interleave(copies), bool(seeing_image))


def plan_cross_decoding(sights: Mapping[int, Sight | None]) -> CrossInputs | None:
    """The rows are the slots' next tokens, in this order."""
    if not (lengths := {slot: len(sight.states) for slot, sight in sights.items() if sight}):
        return None
    rows = [(torch.tensor([row]), sight) for row, sight in enumerate(sights.values()) if sight]
    attending = RowChoice.of([row for row, _ in rows])
    seeing_image = RowChoice.of([row for row, sight in rows if sight.sees_image])
    return CrossInputs(plan_decoding(lengths), attending, seeing_image)


def _cross_problems(
    spans: Sequence[Span], spec: MllamaSpec
) -> tuple[list[Problem], list[Tensor], list[Tensor]]:
    """The problems, the text rows of each, and those rows that see an image."""
    attending, seeing_image, problems = [], [], []
    count = 0
    for rows, seen, sample_images in spans:
        queries = torch.arange(count, count + len(rows))
        if sample_images and not spec.switches.masks_images:
            problems.append(_attend_to_every_tile(queries, sample_images))
            seeing_image.append(rows)
        elif seen:
            keys = torch.cat([image.real for image in seen])
            problems.append(Problem(keys, ((queries, len(keys)),)))
            seeing_image.append(rows)
        elif sample_images and spec.switches.early_text_sees_tiles:
            problems.append(_attend_to_every_tile(queries, sample_images))
        else:
            continue
        attending.append(rows)
        count += len(rows)
    return problems, attending, seeing_image


def _attend_to_every_tile(rows: Tensor, images: Sequence[ImageRows]) -> Problem:
    parts = [
        part
        for image in images
        for part in ((image.real, 1), (image.padding, image.padding_copies))
    ]
    keys = torch.cat([tokens for tokens, _ in parts])
    copies = torch.cat([torch.full_like(tokens, count) for tokens, count in parts])
    return Problem(keys, ((rows, len(keys)),), copies)
