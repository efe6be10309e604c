"""The base of families whose image states replace image tokens in a plain Llama's input."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import nn

from tiletune.data.sample import Normalization, Sample, TiledImage, distinct_images
from tiletune.models.common.decoder import Decoder, decoder_layer
from tiletune.models.common.model import Model
from tiletune.models.common.padding import Padding
from tiletune.models.common.sample_packing import PackedBatch, pack_text, token_indices
from tiletune.models.common.vit import Tiles
from tiletune.models.family import Family, Spec


class InlineFamily(Family[Spec]):
    @property
    def states_per_tile(self) -> int:
        return self.spec.vision.text_tokens_per_tile

    @abstractmethod
    def image_modules(self) -> tuple[nn.Module, nn.Module]:
        """The encoder, which takes `Tiles`, and the projector."""

    def build(self) -> Model:
        layers = (decoder_layer(self.spec.text) for _ in range(self.spec.text.layers))
        return Model(self.spec, *self.image_modules(), Decoder(self.spec, layers, self.rope))

    def pack_images(self, images: Sequence[TiledImage], normalization: Normalization) -> Tiles:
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
        index = torch.arange(len(batch.input_ids))
        for sample, indices, own in zip(samples, token_indices(samples), shown, strict=True):
            if own:
                image_tokens = indices.all[torch.tensor(sample.tokens) == self.spec.image_token_id]
                index[image_tokens] = len(index) + torch.cat([states[image] for image in own])

        blank = TiledImage.blank(self.spec.vision.tile_size)
        tiles = sum(len(image.pixels) for image in images)
        padded = max(tiles, 1)
        if padding:
            padded = padding.size(padded, self.forward_flops(0, [blank.canvas]))
        pixel_values = self.pack_images(images + [blank] * (padded - tiles), normalization)
        return replace(batch, images=pixel_values, embedding_index=index)
