"""Mllama as a family: a tiled encoder that a Llama reads through cross-attention layers."""

import re
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from checkpoint.assets.bundle import Assets
from checkpoint.assets.tokenizer_files import SPECIAL_TOKENS
from checkpoint.formats.hf.config import Settings
from checkpoint.keys import renamed
from checkpoint.resize import Channels
from checkpoint.source import Description, Format, SegmentSource, Source
from checkpoint.spec import ResizeRule
from checkpoint.storage.regions import Region, Segments
from tiletune.data.chat.template import ChatConventions
from tiletune.data.images import cut_up, scaled
from tiletune.data.sample import Canvas, Normalization, Sample, TiledImage, distinct_images
from tiletune.errors import UserError
from tiletune.models.common.flops import ImageSizes
from tiletune.models.common.model import Model
from tiletune.models.common.padding import Padding
from tiletune.models.common.sample_packing import PackedBatch, pack_text
from tiletune.models.common.tp_plan import DECODER_PLAN, TpPlan, block_plan, replicated
from tiletune.models.family import CrossKV, Family
from tiletune.models.mllama import keys, tile_tables
from tiletune.models.mllama.assets import (
    CHAT_TEMPLATE,
    IMAGE_SETTINGS,
    STOP_TOKENS,
    updated_assets,
)
from tiletune.models.mllama.config import GATED_CONFIGS, MllamaSpec, parse_config
from tiletune.models.mllama.cross_attention import (
    CrossInputs,
    cross_inputs,
    cross_kv_of,
    plan_cross_decoding,
)
from tiletune.models.mllama.images import (
    ImageInputs,
    ImageTokens,
    choose_canvas,
    distinct_padding_tiles,
    pack_images,
)
from tiletune.models.mllama.model import mllama
from tiletune.models.mllama.runtimes import compatibility_notice, numerics_notice, runtimes
from tiletune.models.mllama.tile_tables import AveragedGrid, as_rows, rows_fit_grid, table_segments

_TP_PLAN: TpPlan = {
    **replicated("encoder.conv", "encoder.class_embedding", "encoder.ln_pre", "encoder.ln_post"),
    **replicated(*keys.TABLES_AND_GATES, "decoder.layers.*.ca_norm", "decoder.layers.*.ca_scale"),
    **block_plan("encoder.layers", "encoder.global_layers", "decoder.layers"),
    "projector": "colwise_gather",
    **DECODER_PLAN,
}


class Mllama(Family[MllamaSpec]):
    spec_class = MllamaSpec
    title = "Llama 3.2 Vision"
    model_types = ("mllama",)
    formats = ("hf", "meta", "torchtune", "dcp")
    hf_keys, tp_plan = keys.HF_KEYS, _TP_PLAN
    chat = ChatConventions(
        image_token="<|image|>",
        stop_tokens=STOP_TOKENS,
        template=CHAT_TEMPLATE,
        named_tokens={"bos_token": "<|begin_of_text|>", "eos_token": "<|eot_id|>"},
        has_one_bos=True,
        named_templates={"llama3": CHAT_TEMPLATE},
        reserved=re.compile(
            "|".join((*map(re.escape, SPECIAL_TOKENS), r"<\|reserved_special_token_\d+\|>"))
        ),
        answer=re.compile(
            r"<\|start_header_id\|>assistant<\|end_header_id\|>\n\n(.*?<\|eo[tm]_id\|>)", re.DOTALL
        ),
    )
    image_fits = MappingProxyType[str, Settings]({"pad": {}})
    position_tables = keys.POSITION_TABLES
    table_modules = keys.TABLES_AND_GATES
    hf_layout_tables = keys.TILE_TABLES
    gated_configs = GATED_CONFIGS
    usual_image_settings = IMAGE_SETTINGS
    fingerprinted = (
        *("text.cross_layers", "vision.global_layers", "vision.taps"),
        *("vision.table_layout", "vision.all_cells_known"),
    )

    @staticmethod
    def read_spec(config: Settings, assets: Assets) -> MllamaSpec:
        return parse_config(config)

    def updated_assets(self, assets: Assets) -> Assets:
        return updated_assets(assets, self.spec)

    def facts(self) -> dict[str, str]:
        vision = self.spec.vision
        cells = "every cell" if vision.all_cells_known else "the cells that aspect ratios use"
        tables = {
            "grid": f"a grid with {cells}",
            "rows": "a row per aspect ratio; they fit no grid",
        }
        return {
            "fusion": f"{len(self.spec.text.cross_layers)} of the decoder's layers are "
            f"cross-attention, and the encoder has {vision.global_layers} more that are global",
            "tile tables": tables[vision.table_layout],
        }

    def runtimes(self) -> str:
        return runtimes(self.spec)

    def build(self) -> Model:
        try:
            from torchtune.modules import TanhGate  # which takes a second, and starts CUDA
        except ImportError as error:
            raise UserError(
                f"torchtune cannot be imported ({error}). It needs a torchao before 0.16: "
                "run `pip install 'torchao==0.13.*'`."
            ) from error
        return mllama(self.spec, self.rope, TanhGate)

    def build_for_shapes(self) -> Model:
        return mllama(self.spec, self.rope, lambda: nn.ParameterDict({"scale": torch.empty(1)}))

    def part_of(self, name: str) -> str:
        match name.split("."):
            case ["decoder", "layers", index, *_] if int(index) in self.spec.text.cross_layers:
                return "fusion"
        return super().part_of(name)

    def image_sizes(self, canvases: Sequence[Canvas]) -> ImageSizes:
        vision, text, each = self.spec.vision, self.spec.text, self.spec.vision.tokens_per_tile
        tiles = [(c.tiles, distinct_padding_tiles(c.tiles, vision)) for c in canvases]
        tokens = each * sum(map(sum, tiles))
        return ImageSizes(
            patches=each * sum(real for real, _ in tiles),
            encoder_tokens=tokens,
            encoder_layers=vision.layers + vision.global_layers,
            # Padding does not attend to padding.
            attending_pairs=each**2 * sum(real * (real + 2 * padding) for real, padding in tiles),
            image_states=tokens,
            state_dim=vision.output_dim,
            projector_weights=vision.output_dim * text.hidden_size,
            cross_layers=len(text.cross_layers),
        )

    def resize_table(
        self, name: str, table: Tensor, old: MllamaSpec, rule: ResizeRule, channels: Channels
    ) -> Tensor:
        return tile_tables.resize_table(name, table, old.vision, self.spec.vision, rule, channels)

    def canvas(self, width: int, height: int) -> Canvas:
        return choose_canvas(width, height, self.spec.vision.tile_size, self.spec.vision.max_tiles)

    def fullest_canvas(self, most_tokens: int | None = None) -> Canvas:
        vision = self.spec.vision
        return self.canvas(vision.max_tiles * vision.tile_size, vision.tile_size)

    def tiles(self, pixels: Tensor, canvas: Canvas, resample: Image.Resampling) -> Tensor:
        side = self.spec.vision.tile_size
        margins = (0, canvas.columns * side - canvas.width, 0, canvas.rows * side - canvas.height)
        return cut_up(F.pad(scaled(pixels, canvas.width, canvas.height, resample), margins), side)

    def pack_images(
        self, images: Sequence[TiledImage], normalization: Normalization
    ) -> ImageInputs:
        return pack_images(images, self.spec, normalization)[0]

    def pack(
        self,
        samples: Sequence[Sample],
        normalization: Normalization,
        force_encoder: bool = False,
        padding: Padding | None = None,
    ) -> PackedBatch:
        return self.pack_and_locate(samples, normalization, force_encoder, padding)[0]

    def pack_and_locate(
        self,
        samples: Sequence[Sample],
        normalization: Normalization,
        force_encoder: bool = False,
        padding: Padding | None = None,
    ) -> tuple[PackedBatch, list[list[ImageTokens]]]:
        """The batch, and where each sample's images lie among the image states."""
        batch = pack_text(samples, self.position_ids, padding)
        images, shown = distinct_images(samples)
        if not images and not force_encoder:
            return batch, [[] for _ in samples]
        images = images or [TiledImage.blank(self.spec.vision.tile_size)]
        if padding:
            images = [*images, *self._blank_images(images, padding)]
        image_inputs, flat = pack_images(images, self.spec, normalization)
        located = [[flat[image] for image in own] for own in shown]
        cross = cross_inputs(samples, located, self.spec, padding, len(batch.input_ids))
        return replace(batch, images=image_inputs, cross=cross), located

    def _blank_images(self, images: Sequence[TiledImage], padding: Padding) -> Iterator[TiledImage]:
        for tiles, count in Counter(len(image.pixels) for image in images).items():
            canvas = Canvas(1, tiles, 1, 1)
            for _ in range(padding.size(count, self.forward_flops(0, [canvas])) - count):
                yield TiledImage.blank(self.spec.vision.tile_size, canvas)

    def image_kind(self, canvas: Canvas) -> Hashable:
        return canvas.tiles

    def pack_prompts(
        self, prompts: Sequence[Sample], normalization: Normalization
    ) -> tuple[PackedBatch, Sequence[CrossKV | None]]:
        batch, images = self.pack_and_locate(prompts, normalization)
        pairs = zip(prompts, images, strict=True)
        return batch, [cross_kv_of(prompt, own, self.spec) for prompt, own in pairs]

    def cross_for_decoding(self, cross_kvs: Mapping[int, CrossKV | None]) -> CrossInputs | None:
        return plan_cross_decoding(cross_kvs)

    def file_key(self, name: str) -> str:
        is_cross = name.startswith("decoder.") and self.part_of(name) == "fusion"
        return renamed(name, keys.CROSS_KEYS if is_cross else self.hf_keys)

    def module_key(self, name: str) -> str:
        return renamed(self.file_key(name), keys.IN_MODULES)

    def peft_module(self, name: str) -> str:
        if name in self.table_modules:
            return self.module_key(name).split(".")[2]
        return super().peft_module(name)

    def runtime_notices(self, format: Format) -> list[str]:
        notices = (compatibility_notice(self.spec, format), numerics_notice(self.spec, format))
        return list(filter(None, notices))

    def in_hf_layout(self) -> MllamaSpec:
        return self.spec.with_tables("rows")

    def to_hf_layout(self, table: Tensor) -> Tensor:
        return as_rows(table)

    def compacted(self, source: Source, *, lossy: bool = False) -> Source:
        has_rows = MllamaSpec.of(source.description).vision.table_layout == "rows"
        return AveragedGrid(source) if has_rows and (lossy or rows_fit_grid(source)) else source

    def hf_segments(self, regions: Mapping[str, Region]) -> Segments:
        return {**super().hf_segments(regions), **table_segments(regions, self.spec.vision)}

    def hf_source(self, description: Description, regions: Mapping[str, Region]) -> Source:
        rows, grid = (
            SegmentSource(replace(description, spec=spec), Mllama(spec).hf_segments(regions))
            for spec in (self.spec.with_tables("rows"), self.spec.with_tables("grid"))
        )
        return grid if rows_fit_grid(rows) else rows
