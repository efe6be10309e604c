"""Mllama as a family."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

from checkpoint.assets.bundle import Assets
from checkpoint.errors import CheckpointError
from checkpoint.families.family import Family
from checkpoint.families.mllama import hf_config, hf_keys, resizing, settings, tensors
from checkpoint.families.mllama.released import GATED_CONFIGS
from checkpoint.families.mllama.runtimes import numerics_notice, runtimes
from checkpoint.families.mllama.spec import MllamaSpec, slots_of_cells
from checkpoint.families.mllama.table_layouts import AveragedGrid, as_rows, rows_fit_grid
from checkpoint.ranks.boxes import Shape, cell_box, whole_box
from checkpoint.resizing import Channels
from checkpoint.source import BlockSource, Description, Format, Source
from checkpoint.spec import ResizeRule
from checkpoint.storage.blocks import Block, Blocks
from checkpoint.storage.regions import Region


class Mllama(Family[MllamaSpec]):
    spec_class = MllamaSpec
    title = "Llama 3.2 Vision"
    model_types = ("mllama",)
    formats = ("hf", "meta", "torchtune", "dcp")
    position_tables = tensors.POSITION_TABLES
    table_modules = tensors.TABLES_AND_GATES
    relaid_tables = tensors.TILE_TABLES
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
        return tensors.tensor_shapes(spec)

    def resize_table(
        self,
        name: str,
        table: Tensor,
        old: MllamaSpec,
        new: MllamaSpec,
        rule: ResizeRule,
        own: Channels,
    ) -> Tensor:
        return resizing.resize_table(name, table, old.vision, new.vision, own)

    def file_key(self, name: str, spec: MllamaSpec) -> str:
        return hf_keys.released_key(name, spec)

    def module_key(self, name: str, spec: MllamaSpec) -> str:
        return hf_keys.newer_key(name, spec)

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

    def hf_blocks(self, regions: Mapping[str, Region], spec: MllamaSpec) -> Blocks:
        """As a grid, each cell is read from its first copy, and written to all."""
        blocks = dict(super().hf_blocks(regions, spec))
        shapes = tensors.tensor_shapes(spec.with_tables("rows"))
        for name in tensors.TILE_TABLES:
            shape = shapes[name]
            rows = regions[name].unflattened(shape)
            blocks[name] = [Block(whole_box(shape), (rows,))]
            if spec.vision.table_layout == "grid":
                blocks[name] = [
                    Block(cell_box(*cell, shape), tuple(rows[cell_box(*s, shape)] for s in slots))
                    for cell, slots in slots_of_cells(spec.vision.max_tiles).items()
                ]
        return blocks

    def hf_source(self, description: Description, regions: Mapping[str, Region]) -> Source:
        spec = MllamaSpec.of(description)
        rows, grid = (
            BlockSource(replace(description, spec=laid_out), self.hf_blocks(regions, laid_out))
            for laid_out in (spec.with_tables("rows"), spec.with_tables("grid"))
        )
        return grid if rows_fit_grid(rows) else rows
