"""Writes GGUF files one tensor at a time."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from itertools import count
from math import prod
from pathlib import Path

import numpy as np
import torch
from gguf import (
    GGML_QUANT_SIZES,
    GGMLQuantizationType,
    GGUFValueType,
    GGUFWriter,
    LlamaFileType,
    quantize,
)
from torch.distributed.tensor import DTensor

from checkpoint.formats.gguf.layout import Layout, Stored
from tiletune.distributed.collectives import all_or_none, rank_and_size
from tiletune.distributed.shards import Shape

_F32, _Q8_0 = GGMLQuantizationType.F32, GGMLQuantizationType.Q8_0
_TYPES = {
    torch.float32: _F32,
    torch.float16: GGMLQuantizationType.F16,
    torch.bfloat16: GGMLQuantizationType.BF16,
}


def write_gguf(
    folder: Path,
    layouts: Mapping[str, Layout],
    tensors: Mapping[str, torch.Tensor],
    shapes: Mapping[str, Shape],
    dtypes: Mapping[str, torch.dtype],
    q8_0: bool,
    progress: Callable[[int], None] | None,
) -> None:
    """Collective. Rank 0 writes, and gathers one full tensor at a time."""
    done = count(1)
    for file, layout in layouts.items():
        types = {
            name: _type_of(stored, shapes[name], dtypes[name], q8_0)
            for name, stored in layout.tensors.items()
        }
        with ExitStack() as stack:
            writer = None
            with all_or_none():
                if rank_and_size()[0] == 0:
                    writer = GGUFWriter(folder / file, layout.architecture)
                    stack.callback(writer.close)
                    _write_header(writer, layout, shapes, types)
            for name, stored in layout.tensors.items():
                with all_or_none():
                    tensor = tensors[name]
                whole = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
                with all_or_none():
                    if writer:
                        writer.write_tensor_data(_bytes_of(_as_stored(whole, stored), types[name]))
                    if progress:
                        progress(next(done))


def _type_of(stored: Stored, shape: Shape, dtype: torch.dtype, q8_0: bool) -> GGMLQuantizationType:
    if stored.is_fp32 or len(shape) == 1:
        return _F32
    block_size, _ = GGML_QUANT_SIZES[_Q8_0]  # a row must be a whole number of blocks
    return _Q8_0 if q8_0 and shape[-1] % block_size == 0 else _TYPES[dtype]


def _write_header(
    writer: GGUFWriter,
    layout: Layout,
    shapes: Mapping[str, Shape],
    types: Mapping[str, GGMLQuantizationType],
) -> None:
    """Also writes the constants, which are the file's first tensors."""
    for key, value in layout.settings.items():
        kind = GGUFValueType.UINT32 if type(value) is int else GGUFValueType.get_type(value)
        writer.add_key_value(key, value, kind)
    usual = types[max(types, key=lambda name: prod(shapes[name]))].name
    writer.add_file_type(LlamaFileType["ALL_F32" if usual == "F32" else f"MOSTLY_{usual}"])
    entries = [(key, tuple(value.shape), _F32) for key, value in layout.constants.items()]
    entries += ((stored.key, shapes[name], types[name]) for name, stored in layout.tensors.items())
    for key, shape, tensor_type in entries:
        block_size, block_bytes = GGML_QUANT_SIZES[tensor_type]
        # numpy has no bf16. The writer ignores the numpy dtype if it is given a GGML type.
        size = prod(shape) // block_size * block_bytes
        writer.add_tensor_info(key, shape, np.dtype("f4"), size, tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for constant in layout.constants.values():
        writer.write_tensor_data(_bytes_of(constant, _F32))


def _as_stored(tensor: torch.Tensor, stored: Stored) -> torch.Tensor:
    if stored.rotary_heads:
        # llama.cpp's rope rotates adjacent rows: [heads, 2, head_dim / 2, in] -> [heads, -1, 2, in]
        tensor = tensor.reshape(stored.rotary_heads, 2, -1, tensor.shape[1]).transpose(1, 2)
    if stored.offset or stored.factor != 1:
        tensor = (tensor.float() + stored.offset) * stored.factor
    return tensor


def _bytes_of(tensor: torch.Tensor, tensor_type: GGMLQuantizationType) -> np.ndarray:
    if tensor_type == _Q8_0:
        return quantize(tensor.float().numpy(), _Q8_0)
    values = tensor.float() if tensor_type == _F32 else tensor
    return values.contiguous().view(torch.uint8).numpy()
