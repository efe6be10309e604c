"""The base of families whose image states replace image tokens in the decoder's input."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from tiletune.data.sample import Canvas, Normalization, Sample, TiledImage, distinct_images
from tiletune.models.common.attention import VarlenMetadata
from tiletune.models.common.decoder import Decoder, decoder_layer
from tiletune.models.common.model import Model
from tiletune.models.common.padding import Padding
from tiletune.models.common.sample_packing import (
    PackedBatch,
    pack_text,
    token_indices,
    with_bidirectional,
)
from tiletune.models.common.vit import Tiles
from tiletune.models.family import Family, Spec


class InlineFamily(Family[Spec]):
    @property
    def states_per_tile(self) -> int:
        return self.spec.vision.text_tokens_per_tile

    @abstractmethod
    def image_modules(self) -> tuple[nn.Module, nn.Module]:
        """The encoder, which takes the result of `pack_images`, and the projector."""

    def decoder(self) -> Decoder:
        layers = (decoder_layer(self.spec.text) for _ in range(self.spec.text.layers))
        return Decoder(self.spec, layers, self.rope)

    def build(self) -> Model:
        return Model(self.spec, *self.image_modules(), self.decoder())

    def image_text(self, canvas: Canvas) -> str:
        return self.chat.image_token * (canvas.tiles * self.states_per_tile)

    def image_spans(self, sample: Sample) -> Iterator[slice]:
        """Each image's tokens, in a family that puts no text between an image's tiles."""
        end = 0
        for image in sample.images:
            start = sample.tokens.index(self.spec.image_token_id, end)
            yield slice(start, end := start + len(image.pixels) * self.states_per_tile)

    def pack_images(self, images: Sequence[TiledImage], normalization: Normalization) -> Any:
        pixels = torch.cat([image.pixels for image in images])
        return Tiles.of(pixels, normalization, self.spec.vision)

    def pack(
        self,
        samples: Sequence[Sample],
        normalization: Normalization,
        force_encoder: bool = False,
        padding: Padding | None = None,
    ) -> PackedBatch:
        batch = pack_text(samples, self.position_ids, padding)
        images, shown = distinct_images(samples)
        if not images and not force_encoder:
            return batch
        counts = [len(image.pixels) * self.states_per_tile for image in images]
        states = torch.arange(sum(counts)).split_with_sizes(counts)
        index, packed = torch.arange(len(batch.input_ids)), token_indices(samples)
        for sample, indices, own in zip(samples, packed, shown, strict=True):
            if own:
                image_tokens = indices.all[torch.tensor(sample.tokens) == self.spec.image_token_id]
                index[image_tokens] = len(index) + torch.cat([states[image] for image in own])
        if self.spec.text.has_bidirectional_images:
            assert isinstance(batch.attention, VarlenMetadata)
            pairs = zip(samples, packed, strict=True)
            spans = [(own, span) for sample, own in pairs for span in self.image_spans(sample)]
            batch = replace(batch, attention=with_bidirectional(batch.attention, spans, padding))

        tiles = sum(len(image.pixels) for image in images)
        padded = max(tiles, 1)
        # If every image has shapes of its own, padding would make no two batches more alike.
        if padding and not (images and all(self.image_kind(image.canvas) for image in images)):
            padded = padding.size(padded, self.forward_flops(0, [Canvas(1, 1, 1, 1)]))
        if padded > tiles:
            blank = Canvas(1, padded - tiles, 1, 1)
            images.append(TiledImage.blank(self.spec.vision.tile_size, blank))
        return replace(batch, images=self.pack_images(images, normalization), embedding_index=index)
