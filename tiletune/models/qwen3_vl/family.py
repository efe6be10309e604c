"""Qwen3-VL as a family: an image keeps its shape, and each 2 x 2 patches become a token."""

import math
import re
from collections.abc import Sequence

import torch
from PIL import Image
from torch import Tensor, nn

from checkpoint.assets.bundle import Assets
from checkpoint.formats.hf.config import Settings
from checkpoint.keys import (
    LLAMA_LAYER_KEYS,
    POSITIONS,
    QK_NORM_KEYS,
    KeyTable,
    decoder_keys,
    layer_keys,
)
from tiletune.data.chat.template import ChatConventions
from tiletune.data.images import cut_up, scaled
from tiletune.data.sample import Canvas, Normalization, Sample, TiledImage
from tiletune.models.common.flops import ImageSizes
from tiletune.models.common.inline import InlineFamily
from tiletune.models.common.patch_grid import PatchGrids, dense_length, grid_coordinates
from tiletune.models.common.rope import CosSin, interleaved_mrope
from tiletune.models.common.tp_plan import DECODER_PLAN, TpPlan, block_plan, replicated
from tiletune.models.qwen3_vl import config
from tiletune.models.qwen3_vl.config import Qwen3VLSpec
from tiletune.models.qwen3_vl.model import Encoder, Projector

_VISUAL = "model.visual"
_ENCODER_LAYER_KEYS: KeyTable = {
    "attn.qkv": "attn.qkv",
    "attn.output_proj": "attn.proj",
    "mlp.w1": "mlp.linear_fc1",
    "mlp.w2": "mlp.linear_fc2",
    "sa_norm": "norm1",
    "mlp_norm": "norm2",
}
_MERGER_KEYS: KeyTable = {"norm": "norm", "mlp.w1": "linear_fc1", "mlp.w2": "linear_fc2"}
_HF_KEYS: KeyTable = {
    "encoder.conv": f"{_VISUAL}.patch_embed.proj",
    POSITIONS: f"{_VISUAL}.pos_embed.weight",
    **layer_keys("encoder.layers", f"{_VISUAL}.blocks", _ENCODER_LAYER_KEYS),
    **{f"projector.merger.{name}": f"{_VISUAL}.merger.{key}" for name, key in _MERGER_KEYS.items()},
    **layer_keys("projector.deepstack", f"{_VISUAL}.deepstack_merger_list", _MERGER_KEYS),
    **decoder_keys("model.language_model", "lm_head", {**LLAMA_LAYER_KEYS, **QK_NORM_KEYS}),
}
_MERGER_PLAN: TpPlan = {"norm": "replicate", "mlp.w1": "colwise", "mlp.w2": "rowwise"}
_TP_PLAN: TpPlan = {
    # Split by channel, the table would need an all-gather of its result, which is larger than it.
    **replicated("encoder.conv", POSITIONS),
    **block_plan("encoder.layers", "decoder.layers"),
    **{
        f"projector.{merger}.{name}": style
        for merger in ("merger", "deepstack.*")
        for name, style in _MERGER_PLAN.items()
    },
    **DECODER_PLAN,
}


class Qwen3VL(InlineFamily[Qwen3VLSpec]):
    spec_class = Qwen3VLSpec
    title = "Qwen3-VL"
    model_types = ("qwen3_vl",)
    hf_keys, tp_plan = _HF_KEYS, _TP_PLAN
    chat = ChatConventions(
        "<|image_pad|>",
        stop_tokens=("<|im_end|>",),
        reserved=re.compile(r"<\|(vision_(start|end|pad)|video_pad)\|>"),
    )
    usual_image_settings = config.IMAGE_SETTINGS
    image_fits = config.IMAGE_FITS
    max_aspect_ratio = 200  # as in transformers
    fingerprinted = (
        *("text.head_dim", "text.mrope_section", "vision.min_pixels", "vision.max_pixels"),
        *("vision.deepstack_layers", "tied_head"),
    )
    read_spec = staticmethod(config.read_spec)

    def updated_assets(self, assets: Assets) -> Assets:
        return config.updated_assets(assets, self.spec)

    def facts(self) -> dict[str, str]:
        vision = self.spec.vision
        return {
            "fusion": f"each {vision.tile_size} x {vision.tile_size} px join the text as a token, "
            f"and smaller images are enlarged to {vision.min_pixels:,} pixels",
            "LM head": "the embedding" if self.spec.tied_head else "its own",
        }

    def image_modules(self) -> tuple[nn.Module, nn.Module]:
        return Encoder(self.spec.vision), Projector(self.spec)

    def position_ids(self, sample: Sample) -> Tensor:
        """Time, height and width, [3, tokens]. An image advances them by its longer side."""
        positions, skipped = torch.empty(3, len(sample.tokens), dtype=torch.long), 0
        positions[:] = torch.arange(len(sample.tokens))
        for image, span in zip(sample.images, self.image_spans(sample), strict=True):
            positions[:, span] = span.start - skipped
            positions[1:, span] += grid_coordinates(image.rows, image.columns).T
            saved = len(image.pixels) - max(image.rows, image.columns)
            positions[:, span.stop :] -= saved
            skipped += saved
        return positions

    def rope(self, position_ids: Tensor, is_sliding: bool) -> CosSin:
        return interleaved_mrope(self.spec.text, position_ids, self.spec.text.mrope_section)

    def image_sizes(self, canvases: Sequence[Canvas]) -> ImageSizes:
        vision, mergers = self.spec.vision, 1 + len(self.spec.vision.deepstack_layers)
        patches = [canvas.tiles * vision.tokens_per_tile for canvas in canvases]
        total, pairs = sum(patches), sum(count**2 for count in patches)
        dim = mergers * vision.output_dim
        projector = dim * (vision.output_dim + self.spec.text.hidden_size)
        states = total // vision.tokens_per_tile
        return ImageSizes(total, total, vision.layers, pairs, states, dim, projector)

    def canvas(self, width: int, height: int) -> Canvas:
        """The nearest whole tiles, within the limits on pixels. The rounding is transformers'."""
        vision, side, area = self.spec.vision, self.spec.vision.tile_size, width * height
        tiles = [round(edge / side) for edge in (height, width)]
        if math.prod(tiles) * side**2 > vision.max_pixels:
            shrink = math.sqrt(area / vision.max_pixels)
            tiles = [max(math.floor(edge / shrink / side), 1) for edge in (height, width)]
        elif math.prod(tiles) * side**2 < vision.min_pixels:
            growth = math.sqrt(vision.min_pixels / area)
            tiles = [math.ceil(edge * growth / side) for edge in (height, width)]
        rows, columns = tiles
        return Canvas(rows, columns, columns * side, rows * side)

    def fullest_canvas(self, most_tokens: int | None = None) -> Canvas:
        vision = self.spec.vision
        tiles = min(vision.max_tiles, most_tokens or vision.max_tiles)
        rows, columns = math.isqrt(tiles), tiles // math.isqrt(tiles)
        return Canvas(rows, columns, columns * vision.tile_size, rows * vision.tile_size)

    def tiles(self, pixels: Tensor, canvas: Canvas, resample: Image.Resampling) -> Tensor:
        pixels = scaled(pixels, canvas.width, canvas.height, resample)
        return cut_up(pixels, self.spec.vision.tile_size)

    def image_settings(self, assets: Assets) -> Settings:
        return config.image_settings(assets, self.spec.vision)

    def image_fields(self, assets: Assets) -> Settings:
        return config.pixel_limits(assets, self.spec.vision)

    def image_kind(self, canvas: Canvas) -> int | None:
        return dense_length(canvas.tiles * self.spec.vision.tokens_per_tile)

    def pack_images(self, images: Sequence[TiledImage], normalization: Normalization) -> PatchGrids:
        return PatchGrids.of(images, normalization, self.spec.vision)
