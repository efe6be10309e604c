"""config.json and the processor's files, to and from an Idefics3Spec."""

from math import ceil

from checkpoint.assets.bundle import Assets
from checkpoint.errors import CheckpointError
from checkpoint.families.idefics3.spec import LONGEST_EDGE, Idefics3Spec, Idefics3Vision
from checkpoint.formats.hf.config import FieldTable, Settings, check_fixed, read_fields, read_llama
from checkpoint.storage.files import interpreting

IMAGE_SETTINGS: Settings = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3, "resample": 1}
_VISION_FIELDS: FieldTable = {
    "width": ("hidden_size", 1152),
    "mlp_width": ("intermediate_size", 3072),
    "heads": ("num_attention_heads", 16),
    "layers": ("num_hidden_layers", 12),
    "norm_eps": ("layer_norm_eps", 1e-6),
    "patch_size": ("patch_size", 32),
    "tile_size": ("image_size", 224),
}
_FIXED = {"vision_config": {"hidden_act": "gelu_pytorch_tanh", "num_channels": 3}}
_USUAL_TILES_PER_SIDE = 4
_VIDEO = "video_preprocessor_config.json"


def read_spec(config: Settings, assets: Assets) -> Idefics3Spec:
    check_fixed(config, _FIXED)
    text = read_llama(config)
    sizes = read_fields(config["vision_config"], _VISION_FIELDS)
    vision = Idefics3Vision(
        **sizes, **tiling(assets, sizes["tile_size"]), scale_factor=config.get("scale_factor", 2)
    )
    tied = bool(config.get("tie_word_embeddings"))
    return Idefics3Spec(text, vision, config.get("image_token_id", 128257), "transformers", tied)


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


def restated_assets(assets: Assets, spec: Idefics3Spec) -> Assets:
    vision, config = spec.vision, assets.settings("config.json")
    sizes = {"max_image_size": _edge(vision.tile_size), "size": _edge(vision.longest_edge)}
    encoder = config["vision_config"]
    encoder |= {key: size for key, size in sizes.items() if key in encoder}
    encoder["image_size"] = vision.tile_size
    if "image_seq_len" in config:
        config["image_seq_len"] = vision.text_tokens_per_tile
    # transformers 4 asks the decoder's config, and 5 the whole model's.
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
