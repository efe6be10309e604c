"""The families whose image states take the place of tokens in a plain Llama's text."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import nn

from tiletune.data.processing.sample import (
    Canvas,
    Normalization,
    Sample,
    TiledImage,
    distinct_images,
)
from tiletune.families.architecture import Architecture, Spec
from tiletune.model.decoder import Decoder, SelfLayer
from tiletune.model.inputs import Inputs, pack_text
from tiletune.model.prefixes import sample_rows
from tiletune.model.vit import Tiles
from tiletune.model.whole import Model


class InlineArchitecture(Architecture[Spec]):
    @property
    @abstractmethod
    def states_per_tile(self) -> int: ...

    @abstractmethod
    def image_modules(self) -> tuple[nn.Module, nn.Module]:
        """The encoder, which takes `Tiles`, and the projector."""

    def build(self) -> Model:
        layers = (SelfLayer(self.spec.text) for _ in range(self.spec.text.layers))
        return Model(self.spec, *self.image_modules(), Decoder(self.spec, layers))

    def fullest_canvas(self) -> Canvas:
        return self.canvas(1, 1)

    def pack_images(self, images: Sequence[TiledImage], normalization: Normalization) -> Tiles:
        pixels = torch.cat([image.pixels for image in images])
        return Tiles.of(pixels, normalization, self.spec.vision)

    def pack(
        self, samples: Sequence[Sample], normalization: Normalization, force_encoder: bool = False
    ) -> Inputs:
        inputs, (images, shown) = pack_text(samples), distinct_images(samples)
        token = self.spec.image_token_id
        counts = [len(image.pixels) * self.states_per_tile for image in images]
        states, sources = torch.arange(sum(counts)).split_with_sizes(counts), [torch.arange(0)]
        for sample, rows, own in zip(samples, sample_rows(samples), shown, strict=True):
            if own:
                borrowed = sample.tokens[: rows.borrowed].count(token)
                sources.append(torch.cat([states[image] for image in own])[borrowed:])
        image_rows = (inputs.tokens == token).nonzero().flatten()
        inputs = replace(inputs, image_rows=image_rows, image_sources=torch.cat(sources))
        images = images or [TiledImage.blank(self.spec.vision.tile_size)] * force_encoder
        return replace(inputs, images=self.pack_images(images, normalization)) if images else inputs
