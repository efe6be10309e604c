"""Changing placements through the window exchange."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from dtensor_ext._exchange import Window, fetch
from dtensor_ext._layout import Layout, renumbered, replicating, sharded_dims
from dtensor_ext._results import contiguous_meta, unaliased
from dtensor_ext._torch_internals import local_of, meta_of, reduce_partial, sharded_dim, wrap


def redistribute(dtensor: DTensor, placements: Sequence[Placement]) -> DTensor:
    """Like `DTensor.redistribute`, but a rank receives only what it lacks, on any backend.

    Differentiable. Works without `install()`.
    """
    if len(placements) != dtensor.device_mesh.ndim:
        raise ValueError(
            f"A mesh of shape {dtensor.device_mesh.shape} needs one placement per dim, "
            f"got {tuple(placements)}."
        )
    for placement in placements:
        dim = sharded_dim(placement)
        if dim is not None and not -dtensor.ndim <= dim < dtensor.ndim:
            raise ValueError(f"{placement!r} is out of range for shape {tuple(dtensor.shape)}.")
    target = renumbered(placements, lambda dim: dim % dtensor.ndim)
    if target == dtensor.placements:
        return dtensor
    return cast(DTensor, _Redistribute.apply(dtensor, target))


class _Redistribute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: DTensor, placements: tuple[Placement, ...]) -> DTensor:
        ctx.placements = tensor.placements
        result = reshard(tensor, placements)
        local = unaliased(local_of(result), local_of(tensor))
        return wrap(local, tensor.device_mesh, placements, meta_of(result))

    @staticmethod
    def backward(ctx: Any, grad: DTensor) -> tuple[DTensor, None]:
        # The gradient of each term of a sum is the whole gradient.
        return redistribute(grad, replicating(ctx.placements, partials=())), None


def reshard(tensor: DTensor, placements: tuple[Placement, ...]) -> DTensor:
    """`redistribute` without autograd. The new shard may be a view of the old one."""
    if placements == tensor.placements:
        return tensor
    mesh, local, layout = tensor.device_mesh, local_of(tensor), Layout.of(tensor)
    meta = contiguous_meta(layout.shape, tensor.dtype)
    if mesh.get_coordinate() is None:
        return wrap(local, mesh, placements, meta)

    current = list(layout.placements)
    for m, (old, new) in enumerate(zip(layout.placements, placements, strict=True)):
        if isinstance(old, Partial) and old != new:
            # A reduce-scatter gives the right rows only if no other mesh dim shards that dim.
            scatters = type(new) is Shard and new.dim not in sharded_dims(current)
            current[m] = new if scatters and 0 not in layout.shape else Replicate()
            local = reduce_partial(local, old, mesh, m, current[m])

    source = replace(layout, placements=tuple(current))
    window = Window.onto(source, replace(layout, placements=placements).slices)
    (local,) = fetch(mesh, [local], [window])
    for m, (old, new) in enumerate(zip(current, placements, strict=True)):
        if isinstance(new, Partial) and old != new:
            local = as_partial(local, new, mesh, m)
    return wrap(local.contiguous(), mesh, placements, meta)


def as_partial(value: Tensor, partial: Partial, mesh: DeviceMesh, mesh_dim: int) -> Tensor:
    """Replicate -> Partial: this rank's term, such that the terms reduce to exactly `value`."""
    neutral = neutral_term(partial, mesh, mesh_dim)
    return value if neutral is None else torch.full_like(value, neutral)


def neutral_term(partial: Partial, mesh: DeviceMesh, mesh_dim: int) -> int | None:
    """The identity of the reduce op, or None if this rank must contribute the value itself."""
    if mesh.get_local_rank(mesh_dim) == 0:
        return None
    return {"sum": 0, "bxor": 0, "product": 1}.get(partial.reduce_op)
