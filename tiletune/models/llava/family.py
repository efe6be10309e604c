"""LLaVA as a family: its tensors, their keys, and its one position table."""

from collections.abc import Sequence
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from checkpoint import keys as layers
from checkpoint.assets.bundle import Assets
from checkpoint.keys import UNUSED, KeyTable, renamed, under
from checkpoint.resize import Channels, resize_grid
from checkpoint.spec import ResizeRule
from tiletune.data.chat.template import ChatConventions
from tiletune.data.conversation import RowProblem
from tiletune.data.images import scaled
from tiletune.data.sample import Canvas
from tiletune.distributed.shards import Shape
from tiletune.models.common.flops import ImageSizes, decoder_layer_products, encoder_layer_products
from tiletune.models.common.inline import InlineArchitecture
from tiletune.models.common.vit import Gelu, VitMlp
from tiletune.models.family import Family
from tiletune.models.llava import config as settings
from tiletune.models.llava.config import LlavaSpec
from tiletune.models.llava.model import Encoder

TABLE = "encoder.positions"
_CLIP, _LLAMA = "vision_tower.vision_model", "language_model.model"
_OUTSIDE_LAYERS: KeyTable = {
    "encoder.conv": f"{_CLIP}.embeddings.patch_embedding",
    "encoder.class_token": f"{_CLIP}.embeddings.class_embedding",
    TABLE: f"{_CLIP}.embeddings.position_embedding.weight",
    "encoder.ln_pre": f"{_CLIP}.pre_layrnorm",
    f"{UNUSED}.ln_post": f"{_CLIP}.post_layernorm",
    "projector.w1": "multi_modal_projector.linear_1",
    "projector.w2": "multi_modal_projector.linear_2",
    "decoder.tok_embeddings": f"{_LLAMA}.embed_tokens",
    "decoder.norm.scale": f"{_LLAMA}.norm.weight",
    "decoder.output": "language_model.lm_head",
}
_IN_MODULES: KeyTable = {
    _CLIP: "model.vision_tower",
    _LLAMA: "model.language_model",
    "multi_modal_projector": "model.multi_modal_projector",
    "language_model.lm_head": "lm_head",
}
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


class Llava(Family[LlavaSpec]):
    spec_class = LlavaSpec
    title = "LLaVA"
    model_types = ("llava",)
    position_tables = table_modules = (TABLE,)
    usual_image_settings = settings.IMAGE_SETTINGS
    image_fits = settings.IMAGE_FITS
    fingerprinted = ("vision.used_layers", "vision.pad_colour", "tied_head")

    def read_spec(self, config: dict[str, Any], assets: Assets) -> LlavaSpec:
        return settings.read_spec(config, assets)

    def restated(self, assets: Assets, spec: LlavaSpec) -> Assets:
        return settings.restated_assets(assets, spec)

    def image_settings(self, assets: Assets) -> dict[str, Any]:
        return self.usual_image_settings | assets.image_settings()  # as CLIP's processor does

    def image_fields(self, assets: Assets, tile_size: int) -> dict[str, Any]:
        return {"pad_colour": settings.pad_colour(assets, tile_size)}

    def image_fit(self, spec: LlavaSpec) -> str:
        return "pad" if spec.vision.pad_colour else "crop"

    def tensor_shapes(self, spec: LlavaSpec) -> dict[str, Shape]:
        vision, width = spec.vision, spec.text.hidden_size
        norm: dict[str, Shape] = dict.fromkeys(("weight", "bias"), (vision.hidden_size,))
        shapes: dict[str, Shape] = {
            "encoder.conv.weight": (vision.hidden_size, 3, vision.patch_size, vision.patch_size),
            "encoder.class_token": (vision.hidden_size,),
            TABLE: (vision.tokens_per_tile, vision.hidden_size),
            **under("encoder.ln_pre", norm),
            **under(f"{UNUSED}.ln_post", norm),
        }
        layer = layers.encoder_layer_shapes(vision, attention_bias=True)
        for index in range(vision.layers):
            holder = "encoder.layers" if index < vision.used_layers else UNUSED
            shapes |= under(f"{holder}.{index}", layer)
        shapes |= under("projector.w1", {"weight": (width, vision.hidden_size), "bias": (width,)})
        shapes |= under("projector.w2", {"weight": (width, width), "bias": (width,)})
        return shapes | layers.llama_shapes(spec)

    def resize_table(
        self,
        name: str,
        table: Tensor,
        old: LlavaSpec,
        new: LlavaSpec,
        rule: ResizeRule,
        own: Channels,
    ) -> Tensor:
        grid = resize_grid(table[1:], new.vision.patches_per_side, rule, own)
        return torch.cat([table[:1], grid])

    def file_key(self, name: str, spec: LlavaSpec) -> str:
        match name.split(".", 3):
            case ["encoder", _, index, rest] if index.isdigit():
                return f"{_CLIP}.encoder.layers.{index}.{renamed(rest, layers.VIT_LAYER_KEYS)}"
            case ["decoder", "layers", index, rest]:
                return f"{_LLAMA}.layers.{index}.{renamed(rest, layers.LLAMA_LAYER_KEYS)}"
        return renamed(name, _OUTSIDE_LAYERS)

    def module_key(self, name: str, spec: LlavaSpec) -> str:
        return renamed(self.file_key(name, spec), _IN_MODULES)

    def known_keys(self, name: str, spec: LlavaSpec) -> tuple[str, ...]:
        """transformers 5 took a level out of CLIP. Either layout is found with and without it."""
        file, module = super().known_keys(name, spec)
        return file, module, file.replace(_CLIP, "vision_tower"), self.adapter_keys(module)[1]

    def adapter_keys(self, key: str) -> tuple[str, ...]:
        """PEFT would go on without the encoder's adapters, were they in the other layout alone."""
        return key, key.replace("vision_tower", _CLIP)

    def peft_module(self, name: str, spec: LlavaSpec) -> str:
        return super().peft_module(name, spec).removeprefix("model.vision_tower.")

    def facts(self, spec: LlavaSpec) -> dict[str, str]:
        vision = spec.vision
        tokens, layer = vision.text_tokens_per_tile, vision.used_layers
        return {
            "images": "padded to a square" if vision.pad_colour else "cut to their middle square",
            "fusion": f"an image joins the text as {tokens} tokens, from encoder layer {layer}",
        }


class LlavaArchitecture(InlineArchitecture[LlavaSpec]):
    chat = ChatConventions("<image>", stop_tokens=("</s>",), template=_TEMPLATE, mends_endings=True)

    @property
    def states_per_tile(self) -> int:
        return self.spec.vision.text_tokens_per_tile

    def image_modules(self) -> tuple[nn.Module, nn.Module]:
        vision, width = self.spec.vision, self.spec.text.hidden_size
        return Encoder(vision), VitMlp(vision.hidden_size, width, width, Gelu())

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

    def extent(self, canvases: Sequence[Canvas]) -> ImageSizes:
        vision, images = self.spec.vision, len(canvases)
        rows, states = images * vision.tokens_per_tile, images * self.states_per_tile
        return ImageSizes(rows, vision.used_layers, states, vision.hidden_size)

    def forward_flops(self, tokens: int, canvases: Sequence[Canvas]) -> int:
        text, vision = self.spec.text, self.spec.vision
        rows = vision.tokens_per_tile
        tile = vision.used_layers * encoder_layer_products(vision, rows, rows**2)
        patch = (
            vision.hidden_size * (3 * vision.patch_size**2 + text.hidden_size) + text.hidden_size**2
        )
        decoder = text.layers * decoder_layer_products(text, tokens)
        return 2 * (decoder + len(canvases) * (tile + self.states_per_tile * patch))


def _middle(pixels: Tensor, height: int, width: int) -> Tensor:
    top, left = (pixels.shape[1] - height) // 2, (pixels.shape[2] - width) // 2
    return pixels[:, top : top + height, left : left + width]


ARCHITECTURE = LlavaArchitecture
