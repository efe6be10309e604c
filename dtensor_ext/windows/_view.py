"""view, and so reshape, flatten and unflatten."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement

from dtensor_ext._exchange import fetch, own_slice
from dtensor_ext._layout import Layout, renumbered, slice_shape
from dtensor_ext._results import contiguous_meta, is_outside_mesh, placeholder, unaliased
from dtensor_ext._torch_internals import (
    Meta,
    Op,
    Spec,
    from_spec,
    is_special_partial,
    local_of,
    make_spec,
    meta_of,
    storage_of,
    wrap,
)
from dtensor_ext._view_plan import local_view
from dtensor_ext.windows._operands import reduce_special
from dtensor_ext.windows._torch_internals import VIEW_OPS, declare_alias, infer
from dtensor_ext.windows._view_reshard import cheapest_reshard
from dtensor_ext.windows._write_guard import guard

_VIEW = torch.ops.aten.view.default


def view(op: Op, tensor: DTensor, size: Sequence[int]) -> DTensor:
    mesh, local = tensor.device_mesh, local_of(tensor)
    key = (mesh, id(mesh), tensor.placements, meta_of(tensor), local.shape, tuple(size))
    try:
        plan = _plan(*key)
    except TypeError:  # symbolic sizes have no hash
        plan = _plan.__wrapped__(*key)

    if plan is None:
        result, aliases = _resharded(tensor, size)
    elif local.is_contiguous():
        result, aliases = from_spec(op(local, plan[1]), plan[0]), True
    else:
        # The shard's strides may not allow a view that the global strides do.
        result = from_spec(local.reshape(plan[1]), plan[0])
        aliases = storage_of(local_of(result)) is storage_of(local)
    if not VIEW_OPS[op]:
        return result
    return declare_alias(result, tensor) if aliases else guard(result, tensor)


@lru_cache(maxsize=4096)
def _plan(
    mesh: DeviceMesh,
    mesh_identity: int,  # an equal mesh may belong to a process group that no longer exists
    placements: tuple[Placement, ...],
    meta: Meta,
    local_shape: tuple[int, ...],
    size: tuple[int, ...],
) -> tuple[Spec, tuple[int, ...]] | None:
    new = infer(_VIEW, meta, size)
    if mesh.get_coordinate() is None or (any(map(is_special_partial, placements)) and new != meta):
        return None
    found = local_view(meta.shape, local_shape, new.shape, placements, mesh.shape)
    return None if found is None else (make_spec(mesh, found.placements, new), found.shape)


def _resharded(tensor: DTensor, size: Sequence[int]) -> tuple[DTensor, bool]:
    """Build the view with a window exchange. Also returns whether it still aliases `tensor`."""
    mesh, meta = tensor.device_mesh, infer(_VIEW, meta_of(tensor), tuple(size))
    source = reduce_special(tensor)
    target, window = cheapest_reshard(Layout.of(source), tuple(map(int, meta.shape)))
    if is_outside_mesh(tensor):
        return placeholder(tensor, target.placements, meta), True

    flat = local_of(source).reshape(slice_shape(own_slice(mesh, window.held)))
    (local,) = fetch(mesh, [flat], [window])
    local = local.reshape(slice_shape(own_slice(mesh, target.slices)))
    is_same = storage_of(local) is storage_of(local_of(tensor)) or not local.numel()
    if is_same and window.is_view():
        return wrap(local, mesh, target.placements, meta), True
    # Copy on every rank, even one that received nothing, so that all ranks agree on aliasing.
    local = unaliased(local, local_of(tensor))
    return wrap(local, mesh, target.placements, contiguous_meta(target.shape, meta.dtype)), False


def permute(op: Op, tensor: DTensor, *args: Any) -> DTensor:
    """permute, transpose and t before torch 2.14, which leaves a strided shard on the wrong dim."""
    # For an input of shape (0, 1, 2, ...), the output's shape is the permutation.
    order = infer(op, contiguous_meta(range(tensor.ndim), tensor.dtype), *args).shape
    placements = renumbered(tensor.placements, order.index)
    meta = infer(op, meta_of(tensor), *args)
    if is_outside_mesh(tensor):
        return placeholder(tensor, placements, meta)
    local = op(local_of(tensor), *args)
    return declare_alias(wrap(local, tensor.device_mesh, placements, meta), tensor)
