"""Idefics3 as a family: a SigLIP encoder whose tiles become tokens of a Llama."""

import re
from collections.abc import Sequence

import torch
from PIL import Image
from torch import Tensor, nn

from checkpoint.assets.bundle import Assets
from checkpoint.formats.gguf.layout import Layout
from checkpoint.formats.hf.config import Settings
from checkpoint.keys import (
    POSITIONS,
    KeyTable,
    decoder_keys,
    siglip_keys,
)
from checkpoint.source import Format
from tiletune.data.chat.template import ChatConventions
from tiletune.data.images import cut_up
from tiletune.data.sample import Canvas
from tiletune.models.common.flops import ImageSizes
from tiletune.models.common.inline import InlineFamily
from tiletune.models.common.llama_cpp import layout_notices, matching_runtimes
from tiletune.models.common.tp_plan import DECODER_PLAN, TpPlan, block_plan, replicated
from tiletune.models.idefics3 import config, gguf, llama_cpp
from tiletune.models.idefics3.config import Idefics3Spec
from tiletune.models.idefics3.images import choose_canvas, views
from tiletune.models.idefics3.model import Encoder

_BORDER = "<fake_token_around_image>"
_HF_KEYS: KeyTable = {
    **siglip_keys("model.vision_model"),
    "projector": "model.connector.modality_projection.proj",
    **decoder_keys("model.text_model", "lm_head"),
}
_TP_PLAN: TpPlan = {
    **replicated("encoder.conv", POSITIONS, "encoder.ln_post"),
    **block_plan("encoder.layers", "decoder.layers"),
    "projector": "colwise_gather",
    **DECODER_PLAN,
}


class Idefics3(InlineFamily[Idefics3Spec]):
    spec_class = Idefics3Spec
    title = "Idefics3"
    model_types = ("idefics3", "smolvlm")
    formats = ("hf", "dcp", "gguf")
    hf_keys, tp_plan = _HF_KEYS, _TP_PLAN
    chat = ChatConventions(
        image_token="<image>",
        stop_tokens=("<end_of_utterance>",),
        reserved=re.compile(rf"{_BORDER}|<global-img>|<row_\d+_col_\d+>"),
    )
    shrinking_rule, enlarging_rule = "crop", "wrap"
    usual_image_settings = config.IMAGE_SETTINGS
    image_fits = config.IMAGE_FITS
    fingerprinted = ("vision.scale_factor", "vision.longest_edge", "tied_head")
    read_spec = staticmethod(config.read_spec)

    def updated_assets(self, assets: Assets) -> Assets:
        return config.updated_assets(assets, self.spec)

    def facts(self) -> dict[str, str]:
        whole_view = ", and so does the whole view" if self.fullest_canvas().whole_view else ""
        return {
            "fusion": f"a tile joins the text as {self.states_per_tile} tokens{whole_view}",
            "LM head": "the embedding" if self.spec.tied_head else "its own",
        }

    def runtimes(self) -> str:
        return matching_runtimes(llama_cpp.image_layouts(self.spec), self.spec.numerics)

    def image_modules(self) -> tuple[nn.Module, nn.Module]:
        vision, hidden_size = self.spec.vision, self.spec.text.hidden_size
        return Encoder(vision), nn.Linear(vision.output_dim, hidden_size, bias=False)

    def image_sizes(self, canvases: Sequence[Canvas]) -> ImageSizes:
        vision, tiles = self.spec.vision, sum(canvas.tiles for canvas in canvases)
        tokens, states = tiles * vision.tokens_per_tile, tiles * self.states_per_tile
        pairs, dim = tokens * vision.tokens_per_tile, vision.output_dim
        projector = dim * self.spec.text.hidden_size
        return ImageSizes(tokens, tokens, vision.layers, pairs, states, dim, projector)

    def resize_projector(self, rows: Tensor, old: Idefics3Spec) -> Tensor:
        """Each old patch's weights go to the new patches that cover its part of the square.

        Their sum stays the same, and so does the token of an area that looks the same all over.
        """
        before, after = old.vision.scale_factor, self.spec.vision.scale_factor
        # Of before * after equal steps along a side, the share of an old patch's in a new patch.
        steps = torch.eye(before, dtype=rows.dtype).repeat_interleave(after, dim=0)
        overlap = steps.view(after, before, before).sum(1) / after  # [after, before]
        kernel = rows.view(len(rows), before, before, old.vision.hidden_size)
        return torch.einsum("ay,bx,oyxc->oabc", overlap, overlap, kernel).flatten(1)

    def canvas(self, width: int, height: int) -> Canvas:
        if self.spec.numerics != "transformers":
            return llama_cpp.choose_canvas(width, height, self.spec)
        return choose_canvas(width, height, self.spec.vision)

    def tiles(self, pixels: Tensor, canvas: Canvas, resample: Image.Resampling) -> Tensor:
        vision = self.spec.vision
        if self.spec.numerics != "transformers":
            shown = llama_cpp.views(pixels, canvas, self.spec)
        else:
            shown = views(pixels, canvas, vision, resample)
        return torch.cat([cut_up(view, vision.tile_size) for view in shown])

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

    def image_fields(self, assets: Assets) -> Settings:
        return config.tiling(assets, self.spec.vision.tile_size)

    def runtime_notices(self, format: Format) -> list[str]:
        return layout_notices(llama_cpp.image_layouts(self.spec), self.spec.numerics, format)

    def gguf_layouts(self, assets: Assets) -> dict[str, Layout]:
        return gguf.gguf_layouts(self.spec, self.shapes, assets)
