"""Idefics3 as a family: its tensors, their keys, and its one position table."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from checkpoint.assets.bundle import Assets
from checkpoint.formats.gguf.layout import Layout
from checkpoint.keys import (
    LLAMA_LAYER_KEYS,
    VIT_LAYER_KEYS,
    KeyTable,
    encoder_layer_shapes,
    llama_shapes,
    renamed,
    under,
)
from checkpoint.resize import Channels, resize_grid
from checkpoint.spec import ResizeRule
from tiletune.data.chat.template import ChatConventions
from tiletune.data.images import cut_up, scaled
from tiletune.data.sample import Canvas
from tiletune.distributed.shards import Shape
from tiletune.models.common.flops import ImageSizes, decoder_layer_products, encoder_layer_products
from tiletune.models.common.inline import InlineArchitecture
from tiletune.models.family import Family
from tiletune.models.idefics3 import config as settings
from tiletune.models.idefics3 import gguf
from tiletune.models.idefics3.config import Idefics3Spec
from tiletune.models.idefics3.images import choose_canvas, scaled_size
from tiletune.models.idefics3.model import Encoder

TABLE = "encoder.positions"
_OUTSIDE_LAYERS: KeyTable = {
    "encoder.conv": "model.vision_model.embeddings.patch_embedding",
    TABLE: "model.vision_model.embeddings.position_embedding.weight",
    "encoder.ln_post": "model.vision_model.post_layernorm",
    "projector": "model.connector.modality_projection.proj",
    "decoder.tok_embeddings": "model.text_model.embed_tokens",
    "decoder.norm.scale": "model.text_model.norm.weight",
    "decoder.output": "lm_head",
}
_BORDER = "<fake_token_around_image>"


class Idefics3(Family[Idefics3Spec]):
    spec_class = Idefics3Spec
    title = "Idefics3"
    model_types = ("idefics3", "smolvlm")
    formats = ("hf", "dcp", "gguf")
    position_tables = table_modules = (TABLE,)
    resize_rules = ("bilinear", "crop")
    shrinking_rule = "crop"
    usual_image_settings = settings.IMAGE_SETTINGS
    fingerprinted = ("vision.scale_factor", "vision.longest_edge", "tied_head")

    def read_spec(self, config: dict[str, Any], assets: Assets) -> Idefics3Spec:
        return settings.read_spec(config, assets)

    def restated(self, assets: Assets, spec: Idefics3Spec) -> Assets:
        return settings.restated_assets(assets, spec)

    def image_fields(self, assets: Assets, tile_size: int) -> dict[str, Any]:
        return settings.tiling(assets, tile_size)

    def tensor_shapes(self, spec: Idefics3Spec) -> dict[str, Shape]:
        text, vision = spec.text, spec.vision
        shapes: dict[str, Shape] = {
            "encoder.conv.weight": (vision.hidden_size, 3, vision.patch_size, vision.patch_size),
            "encoder.conv.bias": (vision.hidden_size,),
            TABLE: (vision.tokens_per_tile, vision.hidden_size),
            **under("encoder.ln_post", dict.fromkeys(("weight", "bias"), (vision.hidden_size,))),
        }
        layer = encoder_layer_shapes(vision, attention_bias=True)
        for index in range(vision.layers):
            shapes |= under(f"encoder.layers.{index}", layer)
        shapes["projector.weight"] = (text.hidden_size, vision.output_dim)
        return shapes | llama_shapes(spec)

    def resize_table(
        self,
        name: str,
        table: Tensor,
        old: Idefics3Spec,
        new: Idefics3Spec,
        rule: ResizeRule,
        own: Channels,
    ) -> Tensor:
        return resize_grid(table, new.vision.patches_per_side, rule, own)

    def file_key(self, name: str, spec: Idefics3Spec) -> str:
        match name.split(".", 3):
            case ["encoder", "layers", index, rest]:
                return f"model.vision_model.encoder.layers.{index}.{renamed(rest, VIT_LAYER_KEYS)}"
            case ["decoder", "layers", index, rest]:
                return f"model.text_model.layers.{index}.{renamed(rest, LLAMA_LAYER_KEYS)}"
        return renamed(name, _OUTSIDE_LAYERS)

    def gguf_layouts(self, spec: Idefics3Spec, assets: Assets) -> dict[str, Layout]:
        return gguf.gguf_layouts(spec, self.tensor_shapes(spec), assets)

    def facts(self, spec: Idefics3Spec) -> dict[str, str]:
        tokens = spec.vision.text_tokens_per_tile
        return {
            "fusion": f"a tile joins the text as {tokens} tokens"
            + ", and so does the whole view" * (spec.vision.max_tiles > 1),
            "LM head": "the embedding" if spec.tied_head else "its own",
        }


class Idefics3Architecture(InlineArchitecture[Idefics3Spec]):
    chat = ChatConventions(
        image_token="<image>",
        stop_tokens=("<end_of_utterance>",),
        reserved=re.compile(rf"{_BORDER}|<global-img>|<row_\d+_col_\d+>"),
    )

    @property
    def states_per_tile(self) -> int:
        return self.spec.vision.text_tokens_per_tile

    def image_modules(self) -> tuple[nn.Module, nn.Module]:
        vision, width = self.spec.vision, self.spec.text.hidden_size
        return Encoder(vision), nn.Linear(vision.output_dim, width, bias=False)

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

    def extent(self, canvases: Sequence[Canvas]) -> ImageSizes:
        vision, tiles = self.spec.vision, sum(canvas.tiles for canvas in canvases)
        states = tiles * vision.text_tokens_per_tile
        return ImageSizes(tiles * vision.tokens_per_tile, vision.layers, states, vision.output_dim)

    def forward_flops(self, tokens: int, canvases: Sequence[Canvas]) -> int:
        text, vision = self.spec.text, self.spec.vision
        patches = vision.tokens_per_tile
        tile = vision.layers * encoder_layer_products(vision, patches, patches**2)
        tile += patches * vision.hidden_size * (3 * vision.patch_size**2 + text.hidden_size)
        decoder = text.layers * decoder_layer_products(text, tokens)
        return 2 * (decoder + tile * sum(canvas.tiles for canvas in canvases))


ARCHITECTURE = Idefics3Architecture
