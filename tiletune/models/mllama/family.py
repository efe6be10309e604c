"""Mllama as a family."""

import re
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from checkpoint.assets.bundle import Assets
from checkpoint.assets.tokenizer_files import SPECIAL_TOKENS
from checkpoint.errors import CheckpointError
from checkpoint.resize import Channels
from checkpoint.source import Description, Format, SegmentSource, Source
from checkpoint.spec import ResizeRule
from checkpoint.storage.regions import Region, Segment, Segments
from tiletune.data.chat.template import ChatConventions
from tiletune.data.images import cut_up, scaled
from tiletune.data.sample import Canvas, Normalization, Sample, TiledImage, distinct_images
from tiletune.distributed.shards import Shape, full_slices, tile_slices
from tiletune.errors import UserError
from tiletune.models.common.flops import (
    ImageSizes,
    decoder_layer_products,
    decoder_layer_weights,
    encoder_layer_products,
)
from tiletune.models.common.model import Model
from tiletune.models.common.padding import Padding
from tiletune.models.common.sample_packing import PackedBatch, pack_text
from tiletune.models.family import Architecture, CrossKV, Family
from tiletune.models.mllama import assets as settings
from tiletune.models.mllama import config as hf_config
from tiletune.models.mllama import keys, resize
from tiletune.models.mllama.assets import CHAT_TEMPLATE, STOP_TOKENS
from tiletune.models.mllama.config import GATED_CONFIGS, MllamaSpec, slots_of_cells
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
from tiletune.models.mllama.runtimes import numerics_notice, runtimes
from tiletune.models.mllama.tile_tables import AveragedGrid, as_rows, rows_fit_grid


class Mllama(Family[MllamaSpec]):
    spec_class = MllamaSpec
    title = "Llama 3.2 Vision"
    model_types = ("mllama",)
    formats = ("hf", "meta", "torchtune", "dcp")
    position_tables = keys.POSITION_TABLES
    table_modules = keys.TABLES_AND_GATES
    relaid_tables = keys.TILE_TABLES
    gated_configs = GATED_CONFIGS
    usual_image_settings = settings.IMAGE_SETTINGS
    fingerprinted = (
        *("text.cross_layers", "vision.global_layers", "vision.taps"),
        *("vision.table_layout", "vision.all_cells_known"),
    )

    def read_spec(self, config: dict[str, Any], assets: Assets) -> MllamaSpec:
        return hf_config.parse_config(config)

    def restated(self, assets: Assets, spec: MllamaSpec) -> Assets:
        return settings.restated_assets(assets, spec)

    def tensor_shapes(self, spec: MllamaSpec) -> dict[str, Shape]:
        return keys.tensor_shapes(spec)

    def resize_table(
        self,
        name: str,
        table: Tensor,
        old: MllamaSpec,
        new: MllamaSpec,
        rule: ResizeRule,
        own: Channels,
    ) -> Tensor:
        return resize.resize_table(name, table, old.vision, new.vision, own)

    def file_key(self, name: str, spec: MllamaSpec) -> str:
        return keys.released_key(name, spec)

    def module_key(self, name: str, spec: MllamaSpec) -> str:
        return keys.newer_key(name, spec)

    def peft_module(self, name: str, spec: MllamaSpec) -> str:
        if name in self.table_modules:
            return self.module_key(name, spec).split(".")[2]
        return super().peft_module(name, spec)

    def facts(self, spec: MllamaSpec) -> dict[str, str]:
        vision = spec.vision
        cells = "every cell" if vision.all_cells_known else "the cells that aspect ratios use"
        tables = {
            "grid": f"a grid with {cells}",
            "rows": "a row per aspect ratio; they fit no grid",
        }
        return {
            "fusion": f"{len(spec.text.cross_layers)} of the decoder's layers are cross-attention, "
            f"and the encoder has {vision.global_layers} more that are global",
            "tile tables": tables[vision.table_layout],
        }

    def check_tables(self, spec: MllamaSpec, format: Format) -> None:
        if format in ("meta", "torchtune") and spec.vision.table_layout == "rows":
            raise CheckpointError(
                f"The {format} format holds one grid of tile positions, and this model's rows for "
                "the aspect ratios fit none, as happens when transformers trains them. Convert "
                "with --average-rows, which changes the model, or use hf or dcp, which keep it "
                "exactly."
            )

    def runtimes(self, spec: MllamaSpec) -> str:
        return runtimes(spec)

    def numerics_notice(self, spec: MllamaSpec, format: Format) -> str | None:
        return numerics_notice(spec, format)

    def in_hf_layout(self, spec: MllamaSpec) -> MllamaSpec:
        return spec.with_tables("rows")

    def to_hf_layout(self, table: Tensor) -> Tensor:
        return as_rows(table)

    def compacted(self, source: Source, *, lossy: bool = False) -> Source:
        has_rows = MllamaSpec.of(source.description).vision.table_layout == "rows"
        return AveragedGrid(source) if has_rows and (lossy or rows_fit_grid(source)) else source

    def hf_segments(self, regions: Mapping[str, Region], spec: MllamaSpec) -> Segments:
        """As a grid, each cell is read from its first copy, and written to all."""
        segments = dict(super().hf_segments(regions, spec))
        shapes = keys.tensor_shapes(spec.with_tables("rows"))
        for name in keys.TILE_TABLES:
            shape = shapes[name]
            rows = regions[name].unflattened(shape)
            segments[name] = [Segment(full_slices(shape), (rows,))]
            if spec.vision.table_layout == "grid":
                segments[name] = [
                    Segment(
                        tile_slices(*cell, shape),
                        tuple(rows[tile_slices(*s, shape)] for s in slots),
                    )
                    for cell, slots in slots_of_cells(spec.vision.max_tiles).items()
                ]
        return segments

    def hf_source(self, description: Description, regions: Mapping[str, Region]) -> Source:
        spec = MllamaSpec.of(description)
        rows, grid = (
            SegmentSource(replace(description, spec=laid_out), self.hf_segments(regions, laid_out))
            for laid_out in (spec.with_tables("rows"), spec.with_tables("grid"))
        )
        return grid if rows_fit_grid(rows) else rows


class MllamaArchitecture(Architecture[MllamaSpec]):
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

    def build(self) -> Model:
        # Only now, since importing torchtune takes a second and starts CUDA.
        try:
            from tiletune.models.mllama.model import mllama
        except ImportError as error:
            raise UserError(
                f"torchtune cannot be imported ({error}). It needs a torchao before 0.16: "
                "run `pip install 'torchao==0.13.*'`."
            ) from error

        return mllama(self.spec, self.rope)

    def part_of(self, name: str) -> str:
        match name.split("."):
            case ["decoder", "layers", index, *_] if int(index) in self.spec.text.cross_layers:
                return "fusion"
        return super().part_of(name)

    def canvas(self, width: int, height: int) -> Canvas:
        return choose_canvas(width, height, self.spec.vision.tile_size, self.spec.vision.max_tiles)

    def fullest_canvas(self) -> Canvas:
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

    def image_kind(self, canvas: Canvas) -> Hashable:
        return canvas.tiles

    def joined_states(self, images: Sequence[TiledImage], states: Sequence[Tensor]) -> Tensor:
        real = [len(image.pixels) * self.spec.vision.tokens_per_tile for image in images]
        pairs = list(zip(states, real, strict=True))
        return torch.cat([own[:end] for own, end in pairs] + [own[end:] for own, end in pairs])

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

    def pack_prompts(
        self, prompts: Sequence[Sample], normalization: Normalization
    ) -> tuple[PackedBatch, Sequence[CrossKV | None]]:
        inputs, images = self.pack_and_locate(prompts, normalization)
        return inputs, [
            cross_kv_of(p, own, self.spec) for p, own in zip(prompts, images, strict=True)
        ]

    def cross_for_decoding(self, cross_kvs: Mapping[int, CrossKV | None]) -> CrossInputs | None:
        return plan_cross_decoding(cross_kvs)

    def extent(self, canvases: Sequence[Canvas]) -> ImageSizes:
        vision = self.spec.vision
        tiles = sum(c.tiles + distinct_padding_tiles(c.tiles, vision) for c in canvases)
        rows, layers = tiles * vision.tokens_per_tile, vision.layers + vision.global_layers
        return ImageSizes(rows, layers, rows, vision.output_dim, len(self.spec.text.cross_layers))

    def forward_flops(self, tokens: int, canvases: Sequence[Canvas]) -> int:
        text, vision = self.spec.text, self.spec.vision
        kv_weights, other_weights = decoder_layer_weights(text)
        cross_layers = len(text.cross_layers) if canvases else 0
        products = (text.layers - len(text.cross_layers)) * decoder_layer_products(text, tokens)
        products += cross_layers * tokens * other_weights
        for canvas in canvases:
            real = canvas.tiles * vision.tokens_per_tile
            rows = real + distinct_padding_tiles(canvas.tiles, vision) * vision.tokens_per_tile
            layer = encoder_layer_products(vision, rows, real * rows + (rows - real) * real)
            products += (vision.layers + vision.global_layers) * layer
            products += real * 3 * vision.patch_size**2 * vision.hidden_size
            products += rows * vision.output_dim * text.hidden_size
            products += cross_layers * (rows * kv_weights + 2 * tokens * real * text.hidden_size)
        return 2 * products


ARCHITECTURE = MllamaArchitecture
