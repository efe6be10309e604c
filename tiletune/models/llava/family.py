"""LLaVA as a family: a CLIP encoder whose one tile becomes tokens of a Llama."""

from collections.abc import Sequence

import torch
from PIL import Image
from torch import Tensor, nn

from checkpoint.assets.bundle import Assets
from checkpoint.formats.hf.config import Settings
from checkpoint.keys import (
    POSITIONS,
    UNUSED,
    VIT_LAYER_KEYS,
    KeyTable,
    decoder_keys,
    layer_keys,
)
from checkpoint.resize import Channels, resize_grid
from checkpoint.spec import ResizeRule
from tiletune.data.chat.template import ChatConventions
from tiletune.data.images import scaled
from tiletune.data.sample import Canvas
from tiletune.models.common.flops import ImageSizes
from tiletune.models.common.tp_plan import DECODER_PLAN, TpPlan, block_plan, replicated
from tiletune.models.common.vision_tower import LANGUAGE_MODEL, TOWER, VisionTowerFamily
from tiletune.models.common.vit import Gelu, VitMlp
from tiletune.models.llava import config
from tiletune.models.llava.config import LlavaSpec
from tiletune.models.llava.model import Encoder

_HF_KEYS: KeyTable = {
    "encoder.conv": f"{TOWER}.embeddings.patch_embedding",
    "encoder.class_token": f"{TOWER}.embeddings.class_embedding",
    POSITIONS: f"{TOWER}.embeddings.position_embedding.weight",
    "encoder.ln_pre": f"{TOWER}.pre_layrnorm",
    **layer_keys("encoder.layers", f"{TOWER}.encoder.layers", VIT_LAYER_KEYS),
    **layer_keys(UNUSED, f"{TOWER}.encoder.layers", VIT_LAYER_KEYS),
    f"{UNUSED}.ln_post": f"{TOWER}.post_layernorm",
    "projector.w1": "multi_modal_projector.linear_1",
    "projector.w2": "multi_modal_projector.linear_2",
    **decoder_keys(LANGUAGE_MODEL, "language_model.lm_head"),
}
_TP_PLAN: TpPlan = {
    **replicated("encoder.conv", "encoder.class_token", POSITIONS, "encoder.ln_pre", UNUSED),
    **block_plan("encoder.layers", "decoder.layers"),
    "projector.w1": "colwise",
    "projector.w2": "rowwise",
    **DECODER_PLAN,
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


class Llava(VisionTowerFamily[LlavaSpec]):
    spec_class = LlavaSpec
    title = "LLaVA"
    model_types = ("llava",)
    hf_keys, tp_plan = _HF_KEYS, _TP_PLAN
    chat = ChatConventions("<image>", stop_tokens=("</s>",), template=_TEMPLATE, mends_endings=True)
    usual_image_settings = config.IMAGE_SETTINGS
    image_fits = config.IMAGE_FITS
    max_aspect_ratio = 200  # an image is scaled whole before the crop, so cost grows with it
    fingerprinted = ("vision.used_layers", "vision.pad_colour", "tied_head")
    read_spec = staticmethod(config.read_spec)

    def updated_assets(self, assets: Assets) -> Assets:
        return config.updated_assets(assets, self.spec)

    def facts(self) -> dict[str, str]:
        vision, tokens = self.spec.vision, self.states_per_tile
        return {
            "images": "padded to a square" if vision.pad_colour else "cut to their middle square",
            "fusion": f"an image joins the text as {tokens} tokens, from encoder layer "
            f"{vision.used_layers}",
        }

    def image_modules(self) -> tuple[nn.Module, nn.Module]:
        vision, hidden_size = self.spec.vision, self.spec.text.hidden_size
        return Encoder(vision), VitMlp(vision.hidden_size, hidden_size, hidden_size, Gelu())

    def image_sizes(self, canvases: Sequence[Canvas]) -> ImageSizes:
        vision, hidden = self.spec.vision, self.spec.text.hidden_size
        tokens, states = (len(canvases) * n for n in (vision.tokens_per_tile, self.states_per_tile))
        pairs, dim = tokens * vision.tokens_per_tile, vision.hidden_size
        projector = (dim + hidden) * hidden
        return ImageSizes(states, tokens, vision.used_layers, pairs, states, dim, projector)

    def resize_table(
        self, name: str, table: Tensor, old: LlavaSpec, rule: ResizeRule, channels: Channels
    ) -> Tensor:
        grid = resize_grid(table[1:], self.spec.vision.patches_per_side, rule, channels)
        return torch.cat([table[:1], grid])

    def canvas(self, width: int, height: int) -> Canvas:
        """Without padding, the canvas is longer than the tile, and `tiles` crops its centre."""
        side, (short, long) = self.spec.vision.tile_size, sorted((width, height))
        edge = side if self.spec.vision.pad_colour else int(side * long / short)
        return Canvas(1, 1, *((edge, side) if width > height else (side, edge)))

    def tiles(self, pixels: Tensor, canvas: Canvas, resample: Image.Resampling) -> Tensor:
        if colour := self.spec.vision.pad_colour:
            edge = max(pixels.shape[1:])
            square = torch.tensor(colour, dtype=torch.uint8).repeat(edge, edge, 1).permute(2, 0, 1)
            _centre_crop(square, *pixels.shape[1:]).copy_(pixels)
            pixels = square
        side = self.spec.vision.tile_size
        pixels = scaled(pixels, canvas.width, canvas.height, resample)
        return _centre_crop(pixels, side, side)[None].contiguous()

    def image_settings(self, assets: Assets) -> Settings:
        return self.usual_image_settings | assets.image_settings()  # as CLIP's processor does

    def image_fields(self, assets: Assets) -> Settings:
        return {"pad_colour": config.pad_colour(assets, self.spec.vision.tile_size)}

    def stock_fit(self) -> str:
        return "pad" if self.spec.vision.pad_colour else "crop"


def _centre_crop(pixels: Tensor, height: int, width: int) -> Tensor:
    top, left = (pixels.shape[1] - height) // 2, (pixels.shape[2] - width) // 2
    return pixels[:, top : top + height, left : left + width]
