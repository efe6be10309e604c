"""Idefics3 as an architecture."""

import re
from collections.abc import Sequence

import torch
from PIL import Image
from torch import Tensor, nn

from checkpoint.families.idefics3.spec import Idefics3Spec
from tiletune.data.processing.chat_template import ChatConventions
from tiletune.data.processing.sample import Canvas
from tiletune.data.processing.tiling import cut_up, scaled
from tiletune.families.idefics3.canvas import choose_canvas, scaled_size
from tiletune.families.idefics3.encoder import Encoder
from tiletune.families.inline import InlineArchitecture
from tiletune.model.flops import Extent, decoder_layer_products, encoder_layer_products

_BORDER = "<fake_token_around_image>"


class Idefics3(InlineArchitecture[Idefics3Spec]):
    chat = ChatConventions(
        image_token="<image>",
        stop_tokens=("<end_of_utterance>",),
        reserved=re.compile(rf"{_BORDER}|<global-img>|<row_\d+_col_\d+>"),
    )

    @property
    def states_per_tile(self) -> int:
        return self.spec.vision.text_tokens_per_tile

    def image_modules(self) -> tuple[nn.Module, nn.Module]:
        vision, width = self.spec.vision, self.spec.text.width
        return Encoder(vision), nn.Linear(vision.output_width, width, bias=False)

    def canvas(self, width: int, height: int) -> Canvas:
        return choose_canvas(width, height, self.spec.vision)

    def tiles(self, pixels: Tensor, canvas: Canvas, resample: Image.Resampling) -> Tensor:
        side, (_, height, width) = self.spec.vision.tile_size, pixels.shape
        pixels = scaled(
            pixels, *scaled_size(width, height, self.spec.vision.longest_edge), resample
        )
        pixels = scaled(pixels, canvas.width, canvas.height, resample)
        views = [pixels, scaled(pixels, side, side, resample)] if canvas.whole_view else [pixels]
        return torch.cat([cut_up(view, side) for view in views])

    def image_text(self, canvas: Canvas) -> str:
        tile = self.chat.image_token * self.spec.vision.text_tokens_per_tile
        whole = f"{_BORDER}<global-img>{tile}{_BORDER}"
        if not canvas.whole_view:
            return whole
        lines = (
            "".join(f"{_BORDER}<row_{row + 1}_col_{n + 1}>{tile}" for n in range(canvas.columns))
            for row in range(canvas.rows)
        )
        return "\n".join([*lines, "", whole])

    def extent(self, canvases: Sequence[Canvas]) -> Extent:
        vision, tiles = self.spec.vision, sum(canvas.tiles for canvas in canvases)
        states = tiles * vision.text_tokens_per_tile
        return Extent(tiles * vision.tokens_per_tile, vision.layers, states, vision.output_width)

    def forward_flops(self, tokens: int, canvases: Sequence[Canvas]) -> int:
        text, vision = self.spec.text, self.spec.vision
        patches = vision.tokens_per_tile
        tile = vision.layers * encoder_layer_products(vision, patches, patches**2)
        tile += patches * vision.width * (3 * vision.patch_size**2 + text.width)
        decoder = text.layers * decoder_layer_products(text, tokens)
        return 2 * (decoder + tile * sum(canvas.tiles for canvas in canvases))


ARCHITECTURE = Idefics3
