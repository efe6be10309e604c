"""Idefics3's sizes, read from and written to config.json and the processor's files."""

from dataclasses import dataclass, replace
from math import ceil, isqrt
from typing import Self

from checkpoint.assets.bundle import Assets
from checkpoint.errors import CheckpointError
from checkpoint.formats.hf.config import (
    Settings,
    check_fixed,
    read_fields,
    read_llama,
    read_numerics,
    record_numerics,
    vit_fields,
)
from checkpoint.spec import InlineSpec, MergingVision
from checkpoint.storage.files import interpreting

# The tokens that name a tile's row and column go up to 6 x 6.
_MOST_TILES_PER_SIDE = 6
# transformers' image processor scales any longer edge down to this.
LONGEST_EDGE = 4096
# transformers finds a patch's position by comparing fractions in fp32. At these numbers of patches
# per side it rounds some into their neighbour's, on a CPU or a GPU. Larger grids are not surveyed.
_MISNUMBERED_GRIDS = frozenset(
    {19, 25, 29, 31, 38, 40, 41, 43, 47, 49, 50, 54, 55, 58, 59, 61, 62, 67, 68, 71, 72, 73, 74}
    | {76, 77, 80, 82, 83, 84, 86, 87, 93, 94, 97, 98, 99, 100, 101, 103, 107, 108, 109, 110}
    | {111, 113, 115, 116, 118, 121, 122, 123, 124, 127}
    | {20, 36}  # under torch 2.16, whose arange rounds otherwise
)
# vLLM computes the fractions differently, and is also wrong at these sizes.
_MISNUMBERED_BY_VLLM = frozenset(
    {23, 27, 37, 46, 52, 56, 60, 69, 75, 79, 88, 92, 95, 96, 104, 112, 114, 120, 125}
)
_LARGEST_GRID = 128
IMAGE_SETTINGS: Settings = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3, "resample": 1}
IMAGE_FITS: dict[str, Settings] = {"stretch": {}}
_VISION_FIELDS = vit_fields(hidden_size=1152, heads=16, norm_eps=1e-6)
_FIXED = {"vision_config": {"hidden_act": "gelu_pytorch_tanh", "num_channels": 3}}
_USUAL_TILES_PER_SIDE = 4
_VIDEO = "video_preprocessor_config.json"


@dataclass(frozen=True)
class Idefics3Vision(MergingVision):
    longest_edge: int  # an image is scaled to this, then stretched to whole tiles

    @property
    def output_dim(self) -> int:
        return self.hidden_size * self.scale_factor**2

    def tile_size_fault(self, size: int) -> str | None:
        if (grid := size // self.patch_size) > _LARGEST_GRID:
            return f"has more than the limit of {_LARGEST_GRID} patches a side"
        if fault := super().tile_size_fault(size):
            return fault
        if grid in _MISNUMBERED_GRIDS:
            return (
                f"gives {grid} patches a side, at which transformers rounds positions wrongly and "
                "other runtimes do not"
            )
        return None

    def serving_fault(self, size: int) -> str | None:
        if (grid := size // self.patch_size) not in _MISNUMBERED_BY_VLLM:
            return None
        return f"gives {grid} patches a side, at which vLLM rounds positions wrongly"

    def resized(self, tile_size: int, max_tiles: int) -> Self:
        resized = super().resized(tile_size, max_tiles)
        if resized == self:
            return self
        most = max(min(_MOST_TILES_PER_SIDE, LONGEST_EDGE // tile_size), 1)
        counts = [side**2 for side in range(1, most + 1)]
        if max_tiles not in counts:
            raise CheckpointError(
                f"max_tiles is {max_tiles}, and this model cuts an image into n x n tiles, with n "
                f"up to {_MOST_TILES_PER_SIDE} and at most {LONGEST_EDGE} px an edge. With tiles "
                f"of {tile_size} px, use one of: {', '.join(map(str, counts))}."
            )
        # A whole number of tiles, as vLLM needs. An unsplit image is squeezed from this size into
        # one tile, so a small one would cost a tall image most of its columns.
        per_side = isqrt(max_tiles) if max_tiles > 1 else ceil(self.longest_edge / self.tile_size)
        return replace(resized, longest_edge=min(per_side, most) * tile_size)


@dataclass(frozen=True)
class Idefics3Spec(InlineSpec):
    family = "idefics3"
    known_numerics = ("transformers", "llama.cpp", "llama.cpp-b9222")

    vision: Idefics3Vision


def read_spec(config: Settings, assets: Assets) -> Idefics3Spec:
    check_fixed(config, _FIXED)
    text = read_llama(config)
    sizes = read_fields(config["vision_config"], _VISION_FIELDS)
    vision = Idefics3Vision(
        **sizes, **tiling(assets, sizes["tile_size"]), scale_factor=config.get("scale_factor", 2)
    )
    tied = bool(config.get("tie_word_embeddings"))
    numerics = read_numerics(config)
    return Idefics3Spec(text, vision, config.get("image_token_id", 128257), numerics, tied)


def tiling(assets: Assets, tile_size: int) -> dict[str, int]:
    """Only the image processor knows how many tiles an image gets."""
    images = assets.image_settings()
    path = assets.image_settings_path()
    with interpreting(path):
        if not images.get("do_resize", True):
            raise ValueError("do_resize is false, and only true is supported")
        side = images.get("max_image_size", _edge(tile_size))["longest_edge"]
        edge = images.get("size", _edge(_USUAL_TILES_PER_SIDE * tile_size))["longest_edge"]
        per_side = ceil(min(edge, LONGEST_EDGE) / tile_size)
    if side != tile_size:
        raise CheckpointError(
            f"{path} cuts tiles of {side} px, and the position table is for {tile_size}. Set its "
            f"max_image_size to {tile_size}. To change the tile size, use model.tile_size."
        )
    splits = images.get("do_image_splitting", True)
    return {"longest_edge": edge, "max_tiles": per_side**2 if splits else 1}


def updated_assets(assets: Assets, spec: Idefics3Spec) -> Assets:
    vision, config = spec.vision, assets.settings("config.json")
    sizes = {"max_image_size": _edge(vision.tile_size), "size": _edge(vision.longest_edge)}
    encoder = config["vision_config"]
    encoder |= {key: size for key, size in sizes.items() if key in encoder}
    encoder["image_size"] = vision.tile_size
    config["scale_factor"] = vision.scale_factor
    if "pixel_shuffle_factor" in config["text_config"]:
        config["text_config"]["pixel_shuffle_factor"] = vision.scale_factor
    record_numerics(config, spec.numerics)
    if "image_seq_len" in config:
        config["image_seq_len"] = vision.text_tokens_per_tile
    # transformers 4 reads this from text_config, and 5 from the top level.
    for section in (config, config["text_config"]):
        section["tie_word_embeddings"] = spec.tied_head

    prefix = "SmolVLM" if config["model_type"] == "smolvlm" else "Idefics3"
    kinds = {
        "image_processor_type": f"{prefix}ImageProcessor",
        "processor_class": f"{prefix}Processor",
    }
    images: Settings = kinds | (assets.image_settings() or IMAGE_SETTINGS) | sizes
    images["do_image_splitting"] = vision.max_tiles > 1
    processor = assets.settings("processor_config.json")
    processor["image_seq_len"] = vision.text_tokens_per_tile
    settings = {"config.json": config, "processor_config.json": processor}
    if video := processor.pop("video_processor", None) or assets.settings(_VIDEO):
        settings[_VIDEO] = _with_frame_size(video, vision.tile_size)
    if sampling := images.get("video_sampling"):
        images["video_sampling"] = sampling | {"video_size": _edge(vision.tile_size)}
    return assets.with_settings(settings).with_image_settings(images)


def _with_frame_size(video: Settings, side: int) -> Settings:
    """A video's frame is one tile."""
    if video.get("max_image_size") == _edge(side):
        return video
    video = video | {"max_image_size": _edge(side), "size": _edge(side)}
    if sampling := video.get("video_sampling"):
        video["video_sampling"] = sampling | {"video_size": _edge(side)}
    return video


def _edge(pixels: int) -> dict[str, int]:
    return {"longest_edge": pixels}
