"""LLaVA as a family: its tensors, their keys, and its one position table."""

from typing import Any

import torch
from torch import Tensor

from checkpoint.assets.bundle import Assets
from checkpoint.families import layers
from checkpoint.families.family import Family
from checkpoint.families.layers import UNUSED, under
from checkpoint.families.llava import settings
from checkpoint.families.llava.spec import LlavaSpec
from checkpoint.formats.key_table import KeyTable, renamed
from checkpoint.ranks.boxes import Shape
from checkpoint.resizing import Channels, resize_grid
from checkpoint.spec import ResizeRule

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
        vision, width = spec.vision, spec.text.width
        norm: dict[str, Shape] = dict.fromkeys(("weight", "bias"), (vision.width,))
        shapes: dict[str, Shape] = {
            "encoder.conv.weight": (vision.width, 3, vision.patch_size, vision.patch_size),
            "encoder.class_token": (vision.width,),
            TABLE: (vision.tokens_per_tile, vision.width),
            **under("encoder.ln_pre", norm),
            **under(f"{UNUSED}.ln_post", norm),
        }
        layer = layers.encoder_layer_shapes(vision, attention_bias=True)
        for index in range(vision.layers):
            holder = "encoder.layers" if index < vision.used_layers else UNUSED
            shapes |= under(f"{holder}.{index}", layer)
        shapes |= under("projector.w1", {"weight": (width, vision.width), "bias": (width,)})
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
