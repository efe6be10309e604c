"""foreach mul and div. Each pair is aligned on its own mesh, and one kernel takes all shards."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate

from dtensor_ext._exchange import Window, fetch
from dtensor_ext._layout import LINEAR, Layout, join, replicating, sharded_dims
from dtensor_ext._redistribute import reshard
from dtensor_ext._results import is_outside_mesh
from dtensor_ext._torch_internals import Op, local_of, meta_of, wrap
from dtensor_ext.windows._expand import expand
from dtensor_ext.windows._operands import on_mesh
from dtensor_ext.windows._torch_internals import infer, is_mutating
from dtensor_ext.windows._write_guard import check_writable


def foreach(op: Op, tensors: Sequence[Tensor], other: Any) -> list[Tensor] | None:
    in_place = is_mutating(op)
    if in_place:
        check_writable(op, (tensor for tensor in tensors if isinstance(tensor, DTensor)))

    operands = list(map(_scalable, tensors))
    if isinstance(other, DTensor):
        other = _plain_scalar(other)
    elif isinstance(other, (list, tuple)) and isinstance(other[0], Tensor):
        pairs = [_aligned(op, *pair, in_place) for pair in zip(operands, other, strict=True)]
        operands, other = [operand for operand, _ in pairs], [local for _, local in pairs]
    results = op([local_of(t) if isinstance(t, DTensor) else t for t in operands], other)

    if not in_place:
        return list(map(_like, operands, results))
    for tensor, operand in zip(tensors, operands, strict=True):
        if operand is not tensor and isinstance(tensor, DTensor) and isinstance(operand, DTensor):
            local_of(tensor).copy_(local_of(reshard(operand, tensor.placements)))
    return None


def _scalable(tensor: Tensor) -> Tensor:
    """Partial sum and avg commute with scaling. With any other Partial, reduce the tensor first."""
    if not isinstance(tensor, DTensor):
        return tensor
    if replicating(tensor.placements, partials=LINEAR) == tensor.placements:
        return tensor
    return reshard(tensor, replicating(tensor.placements, partials=()))


def _plain_scalar(scalar: DTensor) -> Tensor:
    """A scalar DTensor as a plain tensor, which can scale tensors on any mesh."""
    if scalar.numel() != 1:
        raise RuntimeError(f"Expected one number, got a tensor of shape {tuple(scalar.shape)}.")
    replicated = (Replicate(),) * scalar.device_mesh.ndim
    return local_of(reshard(scalar, replicated))


def _aligned(op: Op, tensor: Tensor, other: Tensor, in_place: bool) -> tuple[Tensor, Tensor]:
    """The left operand, and the local part of the right operand that matches its shard."""
    if isinstance(other, DTensor) and other.ndim == 0:
        return tensor, _plain_scalar(other)
    if not isinstance(tensor, DTensor):
        if not isinstance(other, DTensor):
            return tensor, other
        if in_place:
            raise RuntimeError(f"{op} cannot write a DTensor's values into a plain torch.Tensor.")
        tensor = on_mesh(tensor, other.device_mesh, op)
    other = on_mesh(other, tensor.device_mesh, op)

    shape = tensor.shape
    if other.shape != shape:
        shape = torch.broadcast_shapes(shape, other.shape)
    if shape != tensor.shape:
        if in_place:
            raise RuntimeError(f"{op} cannot write {tuple(shape)} into {tuple(tensor.shape)}.")
        tensor = expand(torch.ops.aten.expand.default, tensor, list(shape))
    other = reshard(other, replicating(other.placements, partials=()))
    if other.shape == shape:
        if not in_place and all(placement.is_replicate() for placement in tensor.placements):
            tensor = reshard(tensor, other.placements)
        if other.placements in (tensor.placements, replicating(tensor.placements, partials=())):
            return tensor, local_of(other)
    if is_outside_mesh(tensor):
        return tensor, local_of(tensor).to(other.dtype)
    if not sharded_dims(tensor.placements) and not sharded_dims(other.placements):
        return tensor, local_of(other)

    source, added = Layout.of(other), tensor.ndim - other.ndim
    wanted = [
        tuple(
            runs if size == full else join([range(size)])
            for size, full, runs in zip(source.shape, shape[added:], indices[added:], strict=True)
        )
        for indices in Layout.of(tensor).slices
    ]
    return tensor, fetch(tensor.device_mesh, [local_of(other)], [Window.onto(source, wanted)])[0]


def _like(operand: Tensor, local: Tensor) -> Tensor:
    if not isinstance(operand, DTensor):
        return local
    meta = infer(torch.ops.aten.empty_like.default, meta_of(operand)._replace(dtype=local.dtype))
    return wrap(local, operand.device_mesh, operand.placements, meta)
