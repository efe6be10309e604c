"""Mllama as an architecture."""

import re
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from checkpoint.assets.tokenizer_files import SPECIAL_TOKENS
from checkpoint.families.mllama.settings import CHAT_TEMPLATE, STOP_TOKENS
from checkpoint.families.mllama.spec import MllamaSpec
from tiletune.data.processing.chat_template import ChatConventions
from tiletune.data.processing.sample import (
    Canvas,
    Normalization,
    Sample,
    TiledImage,
    distinct_images,
)
from tiletune.data.processing.tiling import cut_up, scaled
from tiletune.errors import UserError
from tiletune.families.architecture import Architecture, Sight
from tiletune.families.mllama.canvas import choose_canvas
from tiletune.families.mllama.image_inputs import (
    ImageInputs,
    ImageRows,
    distinct_padding_tiles,
    pack_images,
)
from tiletune.families.mllama.packing import (
    CrossInputs,
    cross_inputs,
    plan_cross_decoding,
    sight_of,
)
from tiletune.model.flops import (
    Extent,
    decoder_layer_products,
    decoder_layer_weights,
    encoder_layer_products,
)
from tiletune.model.packed_batch import PackedBatch, pack_text
from tiletune.model.padding import Padding
from tiletune.model.whole import Model


class Mllama(Architecture[MllamaSpec]):
    chat = ChatConventions(
        image_token="<|image|>",
        stop_tokens=STOP_TOKENS,
        template=CHAT_TEMPLATE,
        named_tokens={"bos_token": "<|begin_of_text|>", "eos_token": "<|eot_id|>"},
        has_one_bos=True,
        named_templates={"llama3": CHAT_TEMPLATE},
        reserved=re.compile(
            "|".join((*map(re.escape, SPECIAL_TOKENS), r"<\|reserved_special_token_\d+\|>"))
        ),
        answer=re.compile(
            r"<\|start_header_id\|>assistant<\|end_header_id\|>\n\n(.*?<\|eo[tm]_id\|>)", re.DOTALL
        ),
    )

    def build(self) -> Model:
        # Only now, since importing torchtune takes a second and starts CUDA.
        try:
            from tiletune.families.mllama.module import mllama
        except ImportError as error:
            raise UserError(
                f"torchtune cannot be imported ({error}). It needs a torchao before 0.16: "
                "run `pip install 'torchao==0.13.*'`."
            ) from error

        return mllama(self.spec, self.rope)

    def part_of(self, name: str) -> str:
        match name.split("."):
            case ["decoder", "layers", index, *_] if int(index) in self.spec.text.cross_layers:
                return "fusion"
        return super().part_of(name)

    def canvas(self, width: int, height: int) -> Canvas:
        return choose_canvas(width, height, self.spec.vision.tile_size, self.spec.vision.max_tiles)

    def fullest_canvas(self) -> Canvas:
        vision = self.spec.vision
        return self.canvas(vision.max_tiles * vision.tile_size, vision.tile_size)

    def tiles(self, pixels: Tensor, canvas: Canvas, resample: Image.Resampling) -> Tensor:
        side = self.spec.vision.tile_size
        margins = (0, canvas.columns * side - canvas.width, 0, canvas.rows * side - canvas.height)
        return cut_up(F.pad(scaled(pixels, canvas.width, canvas.height, resample), margins), side)

    def pack_images(
        self, images: Sequence[TiledImage], normalization: Normalization
    ) -> ImageInputs:
        return pack_images(images, self.spec, normalization)[0]

    def image_kind(self, canvas: Canvas) -> Hashable:
        return canvas.tiles

    def joined_states(self, images: Sequence[TiledImage], states: Sequence[Tensor]) -> Tensor:
        real = [len(image.pixels) * self.spec.vision.tokens_per_tile for image in images]
        pairs = list(zip(states, real, strict=True))
        return torch.cat([own[:end] for own, end in pairs] + [own[end:] for own, end in pairs])

    def pack(
        self,
        samples: Sequence[Sample],
        normalization: Normalization,
        force_encoder: bool = False,
        padding: Padding | None = None,
    ) -> PackedBatch:
        return self.pack_and_locate(samples, normalization, force_encoder, padding)[0]

    def pack_and_locate(
        self,
        samples: Sequence[Sample],
        normalization: Normalization,
        force_encoder: bool = False,
        padding: Padding | None = None,
    ) -> tuple[PackedBatch, list[list[ImageRows]]]:
        """The batch, and where each sample's images lie among the image states."""
        batch = pack_text(samples, self.position_ids, padding)
        images, shown = distinct_images(samples)
        if not images and not force_encoder:
            return batch, [[] for _ in samples]
        images = images or [TiledImage.blank(self.spec.vision.tile_size)]
        if padding:
            images = [*images, *self._blank_images(images, padding)]
        image_inputs, flat = pack_images(images, self.spec, normalization)
        located = [[flat[image] for image in own] for own in shown]
        cross = cross_inputs(samples, located, self.spec, padding, len(batch.input_ids))
        return replace(batch, images=image_inputs, cross=cross), located

    def _blank_images(self, images: Sequence[TiledImage], padding: Padding) -> Iterator[TiledImage]:
        for tiles, count in Counter(len(image.pixels) for image in images).items():
            canvas = Canvas(1, tiles, 1, 1)
            for _ in range(padding.size(count, self.forward_flops(0, [canvas])) - count):
                yield TiledImage.blank(self.spec.vision.tile_size, canvas)

    def pack_prompts(
        self, prompts: Sequence[Sample], normalization: Normalization
    ) -> tuple[PackedBatch, Sequence[Sight | None]]:
        inputs, images = self.pack_and_locate(prompts, normalization)
        return inputs, [sight_of(p, own, self.spec) for p, own in zip(prompts, images, strict=True)]

    def cross_for_decoding(self, sights: Mapping[int, Sight | None]) -> CrossInputs | None:
        return plan_cross_decoding(sights)

    def extent(self, canvases: Sequence[Canvas]) -> Extent:
        vision = self.spec.vision
        tiles = sum(c.tiles + distinct_padding_tiles(c.tiles, vision) for c in canvases)
        rows, layers = tiles * vision.tokens_per_tile, vision.layers + vision.global_layers
        return Extent(rows, layers, rows, vision.output_width, len(self.spec.text.cross_layers))

    def forward_flops(self, tokens: int, canvases: Sequence[Canvas]) -> int:
        text, vision = self.spec.text, self.spec.vision
        kv_weights, other_weights = decoder_layer_weights(text)
        cross_layers = len(text.cross_layers) if canvases else 0
        products = (text.layers - len(text.cross_layers)) * decoder_layer_products(text, tokens)
        products += cross_layers * tokens * other_weights
        for canvas in canvases:
            real = canvas.tiles * vision.tokens_per_tile
            rows = real + distinct_padding_tiles(canvas.tiles, vision) * vision.tokens_per_tile
            layer = encoder_layer_products(vision, rows, real * rows + (rows - real) * real)
            products += (vision.layers + vision.global_layers) * layer
            products += real * 3 * vision.patch_size**2 * vision.width
            products += rows * vision.output_width * text.width
            products += cross_layers * (rows * kv_weights + 2 * tokens * real * text.width)
        return 2 * products


ARCHITECTURE = Mllama
