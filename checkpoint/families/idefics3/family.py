"""Idefics3 as a family: its tensors, their keys, and its one position table."""

from typing import Any

from torch import Tensor

from checkpoint.assets.bundle import Assets
from checkpoint.families.family import Family
from checkpoint.families.idefics3 import llama_cpp, settings
from checkpoint.families.idefics3.spec import Idefics3Spec
from checkpoint.families.layers import (
    LLAMA_LAYER_KEYS,
    VIT_LAYER_KEYS,
    encoder_layer_shapes,
    llama_shapes,
    under,
)
from checkpoint.formats.gguf.layout import Layout
from checkpoint.formats.key_table import KeyTable, renamed
from checkpoint.ranks.boxes import Shape
from checkpoint.resizing import Channels, resize_grid
from checkpoint.spec import ResizeRule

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
            "encoder.conv.weight": (vision.width, 3, vision.patch_size, vision.patch_size),
            "encoder.conv.bias": (vision.width,),
            TABLE: (vision.tokens_per_tile, vision.width),
            **under("encoder.ln_post", dict.fromkeys(("weight", "bias"), (vision.width,))),
        }
        layer = encoder_layer_shapes(vision, attention_bias=True)
        for index in range(vision.layers):
            shapes |= under(f"encoder.layers.{index}", layer)
        shapes["projector.weight"] = (text.width, vision.output_width)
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
        return llama_cpp.gguf_layouts(spec, self.tensor_shapes(spec), assets)

    def facts(self, spec: Idefics3Spec) -> dict[str, str]:
        tokens = spec.vision.text_tokens_per_tile
        return {
            "fusion": f"a tile joins the text as {tokens} tokens"
            + ", and so does the whole view" * (spec.vision.max_tiles > 1),
            "LM head": "the embedding" if spec.tied_head else "its own",
        }
