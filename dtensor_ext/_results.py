"""Wraps an op's local result as a DTensor, in the memory format that the global strides imply."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement

from dtensor_ext._torch_internals import Meta, local_of, storage_of, wrap


def contiguous_meta(shape: Sequence[int], dtype: torch.dtype) -> Meta:
    stride = [1] * len(shape)
    for dim in reversed(range(len(shape) - 1)):
        stride[dim] = stride[dim + 1] * max(shape[dim + 1], 1)
    return Meta(tuple(shape), tuple(stride), dtype)


def memory_format(meta: Meta) -> torch.memory_format:
    """Channels-last if the whole tensor is exactly that, and otherwise contiguous."""
    ndim = len(meta.shape)
    if ndim not in (4, 5) or meta.shape[1] == 1:
        return torch.contiguous_format
    step = 1
    for dim in (1, *range(ndim - 1, 1, -1), 0):
        if meta.shape[dim] != 1 and meta.stride[dim] != step:
            return torch.contiguous_format
        step *= meta.shape[dim]
    return torch.channels_last if ndim == 4 else torch.channels_last_3d


def wrap_new(
    local: Tensor, mesh: DeviceMesh, placements: tuple[Placement, ...], meta: Meta
) -> DTensor:
    """Wrap a newly computed shard."""
    return wrap(local.contiguous(memory_format=memory_format(meta)), mesh, placements, meta)


def unaliased(local: Tensor, source: Tensor) -> Tensor:
    """`local`, contiguous and sharing no memory with `source`."""
    if storage_of(local) is storage_of(source):
        return local.clone(memory_format=torch.contiguous_format)
    return local.contiguous()


def is_outside_mesh(tensor: DTensor) -> bool:
    return tensor.device_mesh.get_coordinate() is None


def placeholder(like: DTensor, placements: tuple[Placement, ...], meta: Meta) -> DTensor:
    """The result for a rank outside the mesh, which has the global shape but no data."""
    local = local_of(like).new_zeros((0,) if meta.shape else (), dtype=meta.dtype)
    return wrap(local, like.device_mesh, placements, meta)
