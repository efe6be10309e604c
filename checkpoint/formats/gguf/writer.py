"""Writes GGUF files one tensor at a time."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from itertools import count
from math import prod
from pathlib import Path

import numpy as np
import torch
from gguf import GGMLQuantizationType, GGUFValueType, GGUFWriter, LlamaFileType
from torch.distributed.tensor import DTensor

from checkpoint.formats.gguf.layout import Layout
from tiletune.distributed.collectives import all_or_none, rank_and_size
from tiletune.distributed.shards import Shape

_TYPES = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}


def write_gguf(
    folder: Path,
    layouts: Mapping[str, Layout],
    tensors: Mapping[str, torch.Tensor],
    shapes: Mapping[str, Shape],
    dtypes: Mapping[str, torch.dtype],
    progress: Callable[[int], None] | None,
) -> None:
    """Collective. Rank 0 writes, and gathers one full tensor at a time."""
    done = count(1)
    for file, layout in layouts.items():
        stored_as = {
            name: torch.float32 if stored.is_fp32 or len(shapes[name]) == 1 else dtypes[name]
            for name, stored in layout.tensors.items()
        }
        with ExitStack() as stack:
            writer = None
            with all_or_none():
                if rank_and_size()[0] == 0:
                    writer = GGUFWriter(folder / file, layout.architecture)
                    stack.callback(writer.close)
                    _write_header(writer, layout, shapes, stored_as)
            for name, stored in layout.tensors.items():
                with all_or_none():
                    tensor = tensors[name]
                whole = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
                with all_or_none():
                    if writer:
                        values = whole.to(stored_as[name])
                        writer.write_tensor_data(_bytes_of(values, stored.rotary_heads))
                    if progress:
                        progress(next(done))


def _write_header(
    writer: GGUFWriter,
    layout: Layout,
    shapes: Mapping[str, Shape],
    dtypes: Mapping[str, torch.dtype],
) -> None:
    """Also writes the constants, which are the file's first tensors."""
    for key, value in layout.settings.items():
        kind = GGUFValueType.UINT32 if type(value) is int else GGUFValueType.get_type(value)
        writer.add_key_value(key, value, kind)
    usual = _TYPES[dtypes[max(dtypes, key=lambda name: prod(shapes[name]))]]
    writer.add_file_type(LlamaFileType["ALL_F32" if usual == "F32" else f"MOSTLY_{usual}"])
    entries = [(key, tuple(value.shape), value.dtype) for key, value in layout.constants.items()]
    entries += ((stored.key, shapes[name], dtypes[name]) for name, stored in layout.tensors.items())
    for key, shape, dtype in entries:
        kind_of_tensor = GGMLQuantizationType[_TYPES[dtype]]
        # numpy has no bf16. The writer ignores the numpy dtype if it is given a GGML type.
        size = prod(shape) * dtype.itemsize
        writer.add_tensor_info(key, shape, np.dtype("f4"), size, kind_of_tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for constant in layout.constants.values():
        writer.write_tensor_data(_bytes_of(constant))


def _bytes_of(tensor: torch.Tensor, rotary_heads: int = 0) -> np.ndarray:
    if rotary_heads:
        # llama.cpp's rope rotates adjacent rows: [heads, 2, head_dim / 2, in] -> [heads, -1, 2, in]
        tensor = tensor.reshape(rotary_heads, 2, -1, tensor.shape[1]).transpose(1, 2)
    return tensor.contiguous().view(torch.uint8).numpy()
