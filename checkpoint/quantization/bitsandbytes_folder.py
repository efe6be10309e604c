"""Hugging Face folders that were saved with `load_in_4bit`."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import torch
import torch.nn.functional as F

from checkpoint.errors import CheckpointError
from checkpoint.quantization.nf4 import QuantConfig, Quantized, covering_blocks, dequantize_slices
from checkpoint.source import Description, WrappedSource
from checkpoint.storage.regions import Region, row_major_strides
from tiletune.distributed.shards import Shape, Slices

_STATE = ".quant_state.bitsandbytes__"


def states_four_bits(config: Mapping[str, Any]) -> bool:
    settings = config.get("quantization_config")
    return isinstance(settings, dict) and bool(settings.get("load_in_4bit"))


def is_four_bit(description: Description) -> bool:
    config = description.assets.settings("config.json")
    return description.format == "hf" and states_four_bits(config)


@dataclass(frozen=True)
class _NestedScales:
    """Double quantization: scale = levels[8-bit code] * the scale of its group + offset."""

    levels: Region
    scales: Region
    group: int
    offset: float

    def dequantize(self, codes: torch.Tensor, blocks: slice) -> torch.Tensor:
        groups = torch.arange(blocks.start, blocks.stop) // self.group
        return self.levels.read()[codes.long()] * self.scales.read()[groups] + self.offset


@dataclass(frozen=True)
class StoredMatrix:
    shape: Shape
    dtype: torch.dtype  # before it was quantized
    quant: QuantConfig
    codes: Region
    scales: Region
    nested: _NestedScales | None

    def read(self, blocks: slice) -> Quantized:
        size, count = self.quant.block // 2, blocks.stop - blocks.start
        codes = self.codes[(slice(blocks.start * size, blocks.stop * size),)].read()
        scales = self.scales[(blocks,)].read()
        return Quantized(
            F.pad(codes, (0, count * size - len(codes))).view(count, size),
            self.nested.dequantize(scales, blocks) if self.nested else scales.float(),
        )


@dataclass(frozen=True)
class FourBitSource(WrappedSource):
    """Dequantizes the 4-bit matrices as they are read."""

    matrices: Mapping[str, StoredMatrix]

    def read(self, name: str, slices: Slices) -> torch.Tensor:
        if name not in self.matrices:
            return self.base.read(name, slices)
        matrix = self.matrices[name]
        width, quant = matrix.shape[1], matrix.quant
        covering = matrix.read(covering_blocks(slices, width, quant))
        return dequantize_slices(covering, slices, width, quant, matrix.dtype).contiguous()


def pop_quantized(stored: dict[str, Region]) -> dict[str, StoredMatrix]:
    """Pop the 4-bit matrices from `stored`, leaving a placeholder of each one's shape and dtype."""
    matrices = {}
    for state in [key for key in stored if _STATE in key]:
        key, path = state.partition(_STATE)[0], stored[state].path
        try:
            matrix = matrices[key] = _pop_matrix(stored, key, stored.pop(state))
        except (KeyError, ValueError, TypeError, AttributeError) as error:
            raise CheckpointError(
                f"The 4-bit state of {key} in {path} is damaged ({error!r}). Download it again."
            ) from error
        strides = row_major_strides(matrix.shape)
        stored[key] = replace(matrix.codes, dtype=matrix.dtype, shape=matrix.shape, strides=strides)
    return matrices


def _pop_matrix(stored: dict[str, Region], key: str, state: Region) -> StoredMatrix:
    stated = json.loads(state.read().numpy().tobytes())
    shape, quant = tuple(stated["shape"]), QuantConfig(stated["quant_type"], stated["blocksize"])
    # With bnb_4bit_quant_storage, the same bytes are stored under another dtype.
    size = stored[key].end - stored[key].offset
    codes = replace(stored[key], dtype=torch.uint8, shape=(size,), strides=(1,))
    scales, nested = stored.pop(f"{key}.absmax"), None
    del stored[f"{key}.quant_map"]  # the kernels have the code table built in
    if "nested_blocksize" in stated:
        levels, outer = (stored.pop(f"{key}.nested_{name}") for name in ("quant_map", "absmax"))
        nested = _NestedScales(levels, outer, stated["nested_blocksize"], stated["nested_offset"])
    if (size, scales.shape) != (-(-prod(shape) // 2), (-(-prod(shape) // quant.block),)):
        raise ValueError(f"its codes or scales are not those of shape {list(shape)}")
    return StoredMatrix(shape, getattr(torch, stated["dtype"]), quant, codes, scales, nested)
