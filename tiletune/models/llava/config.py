"""LLaVA's sizes, read from and written to config.json and the processor's files."""

from dataclasses import dataclass
from math import isqrt
from typing import Self

from checkpoint.assets.bundle import Assets
from checkpoint.errors import CheckpointError
from checkpoint.formats.hf.config import (
    Settings,
    check_fixed,
    read_fields,
    read_llama,
    vit_fields,
)
from checkpoint.spec import InlineSpec, VisionSpec
from checkpoint.storage.files import interpreting

IMAGE_SETTINGS: Settings = {
    "image_processor_type": "CLIPImageProcessor",
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
    "resample": 3,
}
# LLaVA 1.5 was trained on padded images, though its release in transformers crops them.
IMAGE_FITS: dict[str, Settings] = {
    "pad": {"image_processor_type": "LlavaImageProcessor", "do_pad": True},
    "crop": {"do_pad": False},
}
_STRATEGY = {"vision_feature_select_strategy": "default"}  # which drops the class token
_FIXED: dict[str, Settings] = {
    "": {**_STRATEGY, "projector_hidden_act": "gelu", "multimodal_projector_bias": True},
    "vision_config": {"model_type": "clip_vision_model", "hidden_act": "quick_gelu"},
}


@dataclass(frozen=True)
class LlavaVision(VisionSpec):
    used_layers: int  # the projector reads the output of the last of these
    # An image is padded to a square with this 8-bit colour. If empty, it is centre-cropped.
    pad_colour: tuple[int, ...]

    @property
    def tokens_per_tile(self) -> int:
        return 1 + self.text_tokens_per_tile  # the class token comes first

    def resized(self, tile_size: int, max_tiles: int) -> Self:
        if max_tiles != 1:
            raise CheckpointError(
                f"max_tiles is {max_tiles}, and LLaVA 1.5 sees an image as one tile. "
                "Leave it at 1, and raise the tile size for more detail."
            )
        return super().resized(tile_size, max_tiles)


@dataclass(frozen=True)
class LlavaSpec(InlineSpec):
    family = "llava"

    vision: LlavaVision

    def resized(
        self,
        tile_size: int | None = None,
        max_tiles: int | None = None,
        numerics: str | None = None,
        max_pixels: int | None = None,
    ) -> Self:
        spec = super().resized(tile_size, max_tiles, numerics, max_pixels)
        positions = self.text.max_positions
        if (tokens := spec.vision.text_tokens_per_tile) >= positions:
            raise CheckpointError(
                f"Tile size {tile_size} makes {tokens:,} tokens of an image, and the model's "
                f"context holds {positions:,}. Use at most "
                f"{isqrt(positions - 1) * self.vision.patch_size}, or less to leave room for text."
            )
        return spec

    def rules(self) -> dict[str, object]:
        return super().rules() | {
            "vision_feature_layer is past the last": self.vision.used_layers > self.vision.layers,
        }


def read_spec(config: Settings, assets: Assets) -> LlavaSpec:
    if "mm_vision_tower" in config:
        raise ValueError("it is in the LLaVA repository's own layout. Use the llava-hf release")
    check_fixed(config, _FIXED)
    sizes = read_fields(config["vision_config"], vit_fields())
    if not isinstance(layer := config.get("vision_feature_layer", -2), int):
        raise ValueError(f"vision_feature_layer is {layer!r}, and only one layer is supported")
    vision = LlavaVision(
        **sizes,
        max_tiles=1,
        used_layers=layer if layer >= 0 else sizes["layers"] + 1 + layer,
        pad_colour=pad_colour(assets, sizes["tile_size"]),
    )
    tied = any(section.get("tie_word_embeddings") for section in (config, config["text_config"]))
    token = int(config.get("image_token_id") or config.get("image_token_index", 32000))
    return LlavaSpec(read_llama(config), vision, token, "transformers", tied)


def pad_colour(assets: Assets, side: int) -> tuple[int, ...]:
    """The padding colour, or () to crop. Refuses a processor whose sizes differ from the tile's."""
    images = IMAGE_SETTINGS | assets.image_settings()
    wanted = _sizes(side) | {"do_resize": True, "do_center_crop": True}
    with interpreting(assets.image_settings_path()):
        for key, value in wanted.items():
            if images.get(key, value) not in (value, side):
                raise ValueError(f"{key} is {images[key]!r}, and this model needs {value!r}")
        pads = images.get("do_pad") and images["image_processor_type"].startswith("Llava")
        return tuple(int(255 * mean) for mean in images["image_mean"]) if pads else ()


def updated_assets(assets: Assets, spec: LlavaSpec) -> Assets:
    vision, config = spec.vision, assets.settings("config.json")
    config["vision_config"]["image_size"] = vision.tile_size
    config["image_seq_length"] = vision.text_tokens_per_tile
    # The processor counts an image's tokens from these, which the first releases left out.
    counting = {**_STRATEGY, "patch_size": vision.patch_size, "num_additional_image_tokens": 1}
    kind = {"processor_class": "LlavaProcessor"}
    processor = kind | assets.settings("processor_config.json") | counting
    images = kind | IMAGE_SETTINGS | assets.image_settings() | _sizes(vision.tile_size)
    settings = {"config.json": config, "processor_config.json": processor}
    return assets.with_settings(settings).with_image_settings(images)


def _sizes(side: int) -> Settings:
    return {"size": {"shortest_edge": side}, "crop_size": {"height": side, "width": side}}
