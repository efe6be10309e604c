"""Gemma 3 as a family: a SigLIP encoder whose one tile is pooled into tokens of the decoder."""

import re
from collections.abc import Mapping, Sequence

from PIL import Image
from torch import Tensor, nn

from checkpoint.assets.bundle import Assets
from checkpoint.formats.gguf.layout import Layout
from checkpoint.formats.hf.config import Settings
from checkpoint.keys import (
    LLAMA_LAYER_KEYS,
    POSITIONS,
    QK_NORM_KEYS,
    KeyTable,
    decoder_keys,
    siglip_keys,
)
from checkpoint.source import Format
from tiletune.data.chat.template import ChatConventions
from tiletune.data.images import scaled
from tiletune.data.sample import Canvas
from tiletune.models.common.decoder import Decoder
from tiletune.models.common.flops import ImageSizes
from tiletune.models.common.llama_cpp import matching_runtimes, padded_canvas
from tiletune.models.common.rope import CosSin, cos_and_sin, rope_frequencies
from tiletune.models.common.tp_plan import DECODER_PLAN, TpPlan, block_plan, replicated
from tiletune.models.common.vision_tower import LANGUAGE_MODEL, TOWER, VisionTowerFamily
from tiletune.models.gemma3 import config, gguf, llama_cpp
from tiletune.models.gemma3.config import Gemma3Spec
from tiletune.models.gemma3.model import Encoder, Projector, gemma_layer

_LAYER_KEYS: KeyTable = {
    **LLAMA_LAYER_KEYS,
    **QK_NORM_KEYS,
    "sa_scale.scale": "post_attention_layernorm.weight",
    "mlp_norm.scale": "pre_feedforward_layernorm.weight",
    "mlp_scale.scale": "post_feedforward_layernorm.weight",
}
_HF_KEYS: KeyTable = {
    **siglip_keys(TOWER),
    "projector.norm.scale": "multi_modal_projector.mm_soft_emb_norm.weight",
    "projector.projection": "multi_modal_projector.mm_input_projection_weight",
    **decoder_keys(LANGUAGE_MODEL, "language_model.lm_head", _LAYER_KEYS),
}
_TP_PLAN: TpPlan = {
    **replicated("encoder.conv", POSITIONS, "encoder.ln_post", "projector"),
    **block_plan("encoder.layers", "decoder.layers"),
    **DECODER_PLAN,
}
_START, _IMAGE, _END = "<start_of_image>", "<image_soft_token>", "<end_of_image>"


class Gemma3(VisionTowerFamily[Gemma3Spec]):
    spec_class = Gemma3Spec
    title = "Gemma 3"
    model_types = ("gemma3",)
    formats = ("hf", "dcp", "gguf")
    hf_keys, tp_plan = _HF_KEYS, _TP_PLAN
    chat = ChatConventions(
        _IMAGE,
        stop_tokens=("<end_of_turn>",),
        reserved=re.compile(f"{_START}|{_END}"),
        image_markup=(_START, f"\n\n{_START}{_IMAGE}{_END}\n\n"),
    )
    shrinking_rule, enlarging_rule = "crop", "wrap"  # the best for SmolVLM, which has a SigLIP too
    usual_image_settings = config.IMAGE_SETTINGS
    gated_configs = config.RELEASES
    overflows_fp16 = True
    fingerprinted = (
        *("text.head_dim", "text.sliding_layers", "text.sliding_window", "text.rope_factor"),
        *("text.sliding_rope_theta", "text.query_pre_attn_scalar"),
        *("vision.scale_factor", "tied_head"),
    )
    read_spec = staticmethod(config.read_spec)

    @property
    def image_fits(self) -> Mapping[str, Settings]:
        return {"stretch" if self.spec.numerics == "transformers" else "pad": {}}

    def updated_assets(self, assets: Assets) -> Assets:
        return config.updated_assets(assets, self.spec)

    def facts(self) -> dict[str, str]:
        text = self.spec.text
        return {
            "fusion": f"an image joins the text as {self.states_per_tile} tokens",
            "window": f"{text.sliding_window:,} tokens, in {len(text.sliding_layers)} layers",
        }

    def runtimes(self) -> str:
        return matching_runtimes(llama_cpp.IMAGE_LAYOUTS, self.spec.numerics)

    def image_modules(self) -> tuple[nn.Module, nn.Module]:
        return Encoder(self.spec.vision), Projector(self.spec)

    def decoder(self) -> Decoder:
        text = self.spec.text
        layers = (gemma_layer(text) for _ in range(text.layers))
        scale = text.hidden_size**0.5
        return Decoder(self.spec, layers, self.rope, embedding_scale=scale, zero_centered_norm=True)

    def rope(self, position_ids: Tensor, is_sliding: bool) -> CosSin:
        text = self.spec.text
        theta = text.sliding_rope_theta if is_sliding else text.rope_theta
        factor = 1 if is_sliding else text.rope_factor
        frequencies = rope_frequencies(text.head_dim, theta, position_ids.device) / factor
        return cos_and_sin(position_ids[:, None] * frequencies)

    def image_sizes(self, canvases: Sequence[Canvas]) -> ImageSizes:
        vision = self.spec.vision
        tokens, states = (len(canvases) * n for n in (vision.tokens_per_tile, self.states_per_tile))
        pairs, dim = tokens * vision.tokens_per_tile, vision.hidden_size
        projector = dim * self.spec.text.hidden_size
        return ImageSizes(tokens, tokens, vision.layers, pairs, states, dim, projector)

    def canvas(self, width: int, height: int) -> Canvas:
        side = self.spec.vision.tile_size
        if self.spec.numerics != "transformers":
            return padded_canvas(width, height, 1, 1, side)
        return Canvas(1, 1, side, side)

    def tiles(self, pixels: Tensor, canvas: Canvas, resample: Image.Resampling) -> Tensor:
        if self.spec.numerics != "transformers":
            return llama_cpp.tile(pixels, canvas, self.spec)[None].contiguous()
        return scaled(pixels, canvas.width, canvas.height, resample)[None].contiguous()

    def image_fields(self, assets: Assets) -> Settings:
        config.check_images(assets, self.spec.vision.tile_size)
        return {}

    def runtime_notices(self, format: Format) -> list[str]:
        return llama_cpp.notices(self.spec, format)

    def gguf_layouts(self, assets: Assets) -> dict[str, Layout]:
        return gguf.gguf_layouts(self.spec, self.shapes, assets)
