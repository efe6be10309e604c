"""Qwen3-VL's sizes, read from and written to config.json and the processor's files."""

from dataclasses import dataclass, replace
from math import isqrt
from typing import Self

from checkpoint.assets.bundle import Assets
from checkpoint.errors import CheckpointError
from checkpoint.formats.hf.config import (
    FieldTable,
    Settings,
    check_fixed,
    read_fields,
    read_rope,
    rope_parameters,
    text_fields,
)
from checkpoint.spec import InlineSpec, TextSpec, VisionSpec
from checkpoint.storage.files import interpreting

# Those of the releases. The two "edges" are numbers of pixels.
IMAGE_SETTINGS: Settings = {
    "image_processor_type": "Qwen2VLImageProcessor",
    "size": {"shortest_edge": 65_536, "longest_edge": 16_777_216},
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
    "resample": 3,
}
IMAGE_FITS: dict[str, Settings] = {"stretch": {}}  # only as far as the nearest whole tiles
# What transformers' image processor takes for a setting that its file leaves out.
_PROCESSOR_DEFAULTS: Settings = {
    "size": {"shortest_edge": 3136, "longest_edge": 1_003_520},
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
    "patch_size": 14,
    "merge_size": 2,
    "temporal_patch_size": 2,
}
_MOST_PIXELS = 2**26  # a sanity limit, four times that of the releases
_TEXT_FIELDS = text_fields(
    vocab_size=151936, intermediate_size=22016, kv_heads=32, head_dim=128, max_positions=128000
)
_VISION_FIELDS: FieldTable = {
    "hidden_size": ("hidden_size", 1152),
    "intermediate_size": ("intermediate_size", 4304),
    "heads": ("num_heads", 16),
    "layers": ("depth", 27),
    "patch_size": ("patch_size", 16),
    "frames": ("temporal_patch_size", 2),
    "table_size": ("num_position_embeddings", 2304),
    "deepstack_layers": ("deepstack_visual_indexes", (8, 16, 24)),
}
VISION_ROPE_THETA = 10_000.0
_FIXED: dict[str, Settings] = {
    "text_config": {
        "model_type": "qwen3_vl_text",
        "hidden_act": "silu",
        "attention_bias": False,
        "attention_dropout": 0,
    },
    "vision_config": {
        "hidden_act": "gelu_pytorch_tanh",
        "in_channels": 3,
    },
}


@dataclass(frozen=True, kw_only=True)
class Qwen3VLText(TextSpec):
    has_qk_norm = True

    head_dim: int = 128
    mrope_section: tuple[int, ...]  # how many frequencies encode time, height and width


@dataclass(frozen=True, kw_only=True)
class Qwen3VLVision(VisionSpec):
    """A tile is the square of patches that merge into one token. max_tiles follows max_pixels."""

    max_pixels: int = 16_777_216
    min_pixels: int
    frames: int  # of the patch embedding, which was made for video too
    table_size: int  # the position table is a square grid with so many entries
    deepstack_layers: tuple[int, ...]  # whose outputs are added to the first decoder layers'

    @property
    def text_tokens_per_tile(self) -> int:
        return 1

    @property
    def output_dim(self) -> int:
        return self.hidden_size * self.tokens_per_tile

    def with_max_pixels(self, max_pixels: int) -> Self:
        if not (least := self.tile_size**2) <= max_pixels <= _MOST_PIXELS:
            side = max(max_pixels, 512) if max_pixels < least else 1024
            raise CheckpointError(
                f"max_pixels is {max_pixels}. Use {least} to {_MOST_PIXELS}. It is an area: "
                f"{side**2} stands for {side} x {side} px."
            )
        # Otherwise a small image would be enlarged past the new limit.
        min_pixels = min(self.min_pixels, max_pixels)
        return replace(
            self, max_pixels=max_pixels, min_pixels=min_pixels, max_tiles=max_pixels // least
        )


@dataclass(frozen=True)
class Qwen3VLSpec(InlineSpec):
    family = "qwen3_vl"

    text: Qwen3VLText
    vision: Qwen3VLVision

    def rules(self) -> dict[str, object]:
        text, vision, taps = self.text, self.vision, self.vision.deepstack_layers
        are_layers = list(taps) == [index for index in range(vision.layers) if index in taps]
        return super().rules() | {
            "mrope_section is not three numbers": len(text.mrope_section) != 3,
            "num_position_embeddings is no square": isqrt(vision.table_size) ** 2
            != vision.table_size,
            "deepstack_visual_indexes is not a rising list of encoder layers": not are_layers,
            "deepstack_visual_indexes is not shorter than the decoder": len(taps) >= text.layers,
        }


def read_spec(config: Settings, assets: Assets) -> Qwen3VLSpec:
    check_fixed(config, _FIXED)
    stated, encoder = config["text_config"], config["vision_config"]
    rope = rope_parameters(stated)
    check_fixed(rope, {"": {"mrope_interleaved": True}})
    axial = {"rope_type": "axial", "rope_theta": VISION_ROPE_THETA}
    check_fixed(encoder, {"rope_parameters": axial})
    text = Qwen3VLText(
        **read_fields(stated, _TEXT_FIELDS),
        **read_rope(stated, 500_000.0),
        mrope_section=tuple(rope.get("mrope_section", (24, 20, 20))),
    )
    if (width := encoder.get("out_hidden_size", 3584)) != text.hidden_size:
        raise ValueError(f"out_hidden_size is {width}, and the decoder's is {text.hidden_size}")
    sizes = read_fields(encoder, _VISION_FIELDS)
    tile_size = sizes["patch_size"] * encoder.get("spatial_merge_size", 2)
    vision = Qwen3VLVision(**sizes, norm_eps=1e-6, tile_size=tile_size, max_tiles=1, min_pixels=1)
    vision = replace(vision, **pixel_limits(assets, vision))
    tied = any(section.get("tie_word_embeddings") for section in (config, stated))
    return Qwen3VLSpec(text, vision, config.get("image_token_id", 151655), "transformers", tied)


def image_settings(assets: Assets, vision: Qwen3VLVision) -> Settings:
    stated = assets.image_settings()
    return _PROCESSOR_DEFAULTS | stated if stated else IMAGE_SETTINGS | _patching(vision)


def pixel_limits(assets: Assets, vision: Qwen3VLVision) -> Settings:
    """Only the image processor states them. Refuses one whose patches are not the model's."""
    images = image_settings(assets, vision)
    with interpreting(assets.image_settings_path()):
        check_fixed(images, {"": {"do_resize": True, **_patching(vision)}})
        least = images.get("min_pixels") or images["size"]["shortest_edge"]
        most = images.get("max_pixels") or images["size"]["longest_edge"]
        return {
            "min_pixels": least,
            "max_pixels": most,
            "max_tiles": max(most // vision.tile_size**2, 1),
        }


def updated_assets(assets: Assets, spec: Qwen3VLSpec) -> Assets:
    vision, config = spec.vision, assets.settings("config.json")
    # transformers 4 reads this from text_config, and 5 from the top level.
    for section in (config, config["text_config"]):
        section["tie_word_embeddings"] = spec.tied_head
    images = {"processor_class": "Qwen3VLProcessor"} | image_settings(assets, vision)
    images["size"] = {"shortest_edge": vision.min_pixels, "longest_edge": vision.max_pixels}
    # Where these older keys are stated, they outrank `size`.
    images |= {key: getattr(vision, key) for key in ("min_pixels", "max_pixels") if images.get(key)}
    return assets.with_settings({"config.json": config}).with_image_settings(images)


def _patching(vision: Qwen3VLVision) -> Settings:
    return {
        "patch_size": vision.patch_size,
        "merge_size": vision.patches_per_side,
        "temporal_patch_size": vision.frames,
    }
