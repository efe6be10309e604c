"""LLaVA as an architecture."""

from collections.abc import Sequence

import torch
from PIL import Image
from torch import Tensor, nn

from checkpoint.families.llava.spec import LlavaSpec
from tiletune.data.processing.chat_template import ChatConventions
from tiletune.data.processing.sample import Canvas
from tiletune.data.processing.tiling import scaled
from tiletune.data.rows.conversation import RowProblem
from tiletune.families.inline import InlineArchitecture
from tiletune.families.llava.encoder import Encoder
from tiletune.model.flops import Extent, decoder_layer_products, encoder_layer_products
from tiletune.model.vit import Gelu, VitMlp

# The released template ends an answer with a space, so a model tuned on it would never stop. This
# one gives the same text with the </s> that the weights were trained on.
_TEMPLATE = """\
{% for message in messages %}
{{ '' if message.role == 'system' else message.role | upper ~ ': ' -}}
{% if message.content is string %}{{ message.content }}{% else %}
{% for part in message.content if part.type == 'image' %}{{ '<image>\\n' }}{% endfor %}
{{ message.content | selectattr('type', 'eq', 'text') | join(' ', 'text') }}{% endif %}
{{ '</s>' if message.role == 'assistant' else ' ' if message.content is string
   or message.content | selectattr('type', 'eq', 'text') | list }}{% endfor %}
{{ 'ASSISTANT:' if add_generation_prompt }}"""
# The whole image is scaled before its middle is cut out, at a cost that grows with this.
_MOST_ELONGATED = 200


class Llava(InlineArchitecture[LlavaSpec]):
    chat = ChatConventions("<image>", stop_tokens=("</s>",), template=_TEMPLATE, mends_endings=True)

    @property
    def states_per_tile(self) -> int:
        return self.spec.vision.text_tokens_per_tile

    def image_modules(self) -> tuple[nn.Module, nn.Module]:
        vision, width = self.spec.vision, self.spec.text.width
        return Encoder(vision), VitMlp(vision.width, width, width, Gelu())

    def canvas(self, width: int, height: int) -> Canvas:
        """Unpadded, the image is longer than its tile."""
        side, (short, long) = self.spec.vision.tile_size, sorted((width, height))
        if long > _MOST_ELONGATED * short:
            raise RowProblem(
                f"an image of {width} x {height} px is over {_MOST_ELONGATED} times as long as "
                "it is wide, and LLaVA sees one square. Cut it up"
            )
        edge = side if self.spec.vision.pad_colour else int(side * long / short)
        return Canvas(1, 1, *((edge, side) if width > height else (side, edge)))

    def tiles(self, pixels: Tensor, canvas: Canvas, resample: Image.Resampling) -> Tensor:
        if colour := self.spec.vision.pad_colour:
            edge = max(pixels.shape[1:])
            square = torch.tensor(colour, dtype=torch.uint8).repeat(edge, edge, 1).permute(2, 0, 1)
            _middle(square, *pixels.shape[1:]).copy_(pixels)
            pixels = square
        side = self.spec.vision.tile_size
        pixels = scaled(pixels, canvas.width, canvas.height, resample)
        return _middle(pixels, side, side)[None].contiguous()

    def image_text(self, canvas: Canvas) -> str:
        return self.chat.image_token * self.states_per_tile

    def extent(self, canvases: Sequence[Canvas]) -> Extent:
        vision, images = self.spec.vision, len(canvases)
        rows, states = images * vision.tokens_per_tile, images * self.states_per_tile
        return Extent(rows, vision.used_layers, states, vision.width)

    def forward_flops(self, tokens: int, canvases: Sequence[Canvas]) -> int:
        text, vision = self.spec.text, self.spec.vision
        rows = vision.tokens_per_tile
        tile = vision.used_layers * encoder_layer_products(vision, rows, rows**2)
        patch = vision.width * (3 * vision.patch_size**2 + text.width) + text.width**2
        decoder = text.layers * decoder_layer_products(text, tokens)
        return 2 * (decoder + len(canvases) * (tile + self.states_per_tile * patch))


def _middle(pixels: Tensor, height: int, width: int) -> Tensor:
    top, left = (pixels.shape[1] - height) // 2, (pixels.shape[2] - width) // 2
    return pixels[:, top : top + height, left : left + width]


ARCHITECTURE = Llava
