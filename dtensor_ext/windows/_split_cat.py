"""split, cat, slice and its backward. Pieces of a sharded dim stay sharded."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate, pairwise

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from dtensor_ext._exchange import Window, copy_common, fetch, own_slice
from dtensor_ext._layout import (
    Layout,
    is_interleaved,
    join,
    replicating,
    select,
    sharded_dims,
    slice_shape,
    with_runs,
    within,
)
from dtensor_ext._redistribute import as_partial, reshard
from dtensor_ext._results import contiguous_meta, is_outside_mesh, placeholder, unaliased, wrap_new
from dtensor_ext._torch_internals import Meta, Op, is_known, local_of, meta_of, sharded_dim, wrap
from dtensor_ext.windows._operands import on_mesh, reduce_special
from dtensor_ext.windows._torch_internals import SPLIT_OPS, declare_alias, infer
from dtensor_ext.windows._write_guard import guard


def split(op: Op, tensor: DTensor, sizes: int | Sequence[int], dim: int = 0) -> list[DTensor]:
    source = reduce_special(tensor)
    metas = infer(op, meta_of(source), sizes, dim)
    dim %= source.ndim
    if is_outside_mesh(source):
        return [placeholder(source, source.placements, meta) for meta in metas]
    if dim in sharded_dims(source.placements):
        bounds = list(accumulate((int(meta.shape[dim]) for meta in metas), initial=0))
        pieces = _take(source, dim, [range(*pair) for pair in pairwise(bounds)])
    else:
        pieces = [(piece, True) for piece in op(local_of(source), sizes, dim)]
    return [
        _piece_of(tensor, source, meta, *piece, is_view=SPLIT_OPS[op])
        for piece, meta in zip(pieces, metas, strict=True)
    ]


def slice_(
    op: Op,
    tensor: DTensor,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> DTensor:
    source = reduce_special(tensor)
    meta, local = infer(op, meta_of(source), dim, start, end, step), local_of(source)
    dim %= source.ndim
    if is_outside_mesh(source):
        return placeholder(source, source.placements, meta)
    if dim not in sharded_dims(source.placements):
        piece = op(local, dim, start, end, step), True
    elif is_known(meta.shape[dim] == source.size(dim)):
        piece = op(local, dim), True
    else:
        (piece,) = _take(source, dim, [range(source.size(dim))[start:end:step]])
    return _piece_of(tensor, source, meta, *piece, is_view=True)


def slice_backward(
    op: Op, grad: DTensor, shape: Sequence[int], dim: int, start: int, end: int, step: int
) -> DTensor:
    """Zeros of the input's shape, with `grad` in the rows that the slice took."""
    grad = reduce_special(grad)
    mesh, placements, local = grad.device_mesh, grad.placements, local_of(grad)
    meta = infer(op, meta_of(grad), shape, dim, start, end, step)
    dim %= grad.ndim
    if is_outside_mesh(grad):
        return placeholder(grad, placements, meta)
    if dim not in sharded_dims(placements):
        local_shape = [*local.shape[:dim], shape[dim], *local.shape[dim + 1 :]]
        return wrap_new(op(local, local_shape, dim, start, end, step), mesh, placements, meta)

    layout, rows = Layout.of(grad), range(shape[dim])[start:end:step]

    def taken(run: range) -> range:
        return range(bisect_left(rows, run.start), bisect_left(rows, run.stop))

    slices = layout.resized(shape).slices
    wanted = [with_runs(indices, dim, join(map(taken, indices[dim]))) for indices in slices]
    (window,) = fetch(mesh, [local], [Window.onto(layout, wanted)])
    indices, window_slice = own_slice(mesh, slices), own_slice(mesh, wanted)
    result = local.new_zeros(slice_shape(indices))
    copy_common(result, indices, window, with_runs(indices, dim, select(rows, window_slice[dim])))
    return wrap_new(result, mesh, placements, meta)


def _take(tensor: DTensor, dim: int, selections: list[range]) -> list[tuple[Tensor, bool]]:
    """This rank's shard of each selection of rows, and whether it is a view on every rank."""
    layout, windows = Layout.of(tensor), []
    for rows in selections:
        shape = (*layout.shape[:dim], len(rows), *layout.shape[dim + 1 :])
        slices = layout.resized(shape).slices
        wanted = [with_runs(indices, dim, select(rows, indices[dim])) for indices in slices]
        windows.append(Window.onto(layout, wanted))
    pieces = fetch(tensor.device_mesh, [local_of(tensor)] * len(windows), windows)
    return [(piece, window.is_view()) for piece, window in zip(pieces, windows, strict=True)]


def _piece_of(
    tensor: DTensor, source: DTensor, meta: Meta, local: Tensor, aliases: bool, is_view: bool
) -> DTensor:
    mesh, placements = source.device_mesh, source.placements
    if is_view and aliases and source is tensor:
        return declare_alias(wrap(local, mesh, placements, meta), tensor)
    dense = contiguous_meta(meta.shape, meta.dtype)
    copy = wrap(unaliased(local, local_of(source)), mesh, placements, dense)
    return guard(copy, tensor) if is_view else copy


def cat(op: Op, tensors: Sequence[Tensor], dim: int = 0) -> DTensor:
    mesh = next(tensor.device_mesh for tensor in tensors if isinstance(tensor, DTensor))
    parts = [reduce_special(on_mesh(tensor, mesh, op)) for tensor in tensors]
    meta = infer(op, tuple(map(meta_of, parts)), dim)
    # torch.cat skips a tensor of shape (0,) among tensors of any other rank.
    parts = [part for part in parts if part.ndim == len(meta.shape)]
    dim %= len(meta.shape)
    placements = _common_placements(parts)
    if is_outside_mesh(parts[0]):
        return placeholder(parts[0], placements, meta)

    if dim not in sharded_dims(placements) and all(p.placements == placements for p in parts):
        local = op([local_of(part) for part in parts], dim)
        return wrap_new(local.to(meta.dtype), mesh, placements, meta)

    parts = [reshard(part, _only_partials_of(placements, part.placements)) for part in parts]
    slices = Layout(tuple(map(int, meta.shape)), mesh.shape, placements).slices
    windows, start = [], 0
    for layout in map(Layout.of, parts):
        stop = start + layout.shape[dim]
        wanted = [with_runs(indices, dim, within(indices[dim], start, stop)) for indices in slices]
        windows.append(Window.onto(layout, wanted))
        start = stop
    pieces = fetch(mesh, [local_of(part).to(meta.dtype) for part in parts], windows)
    for m, placement in enumerate(placements):
        if isinstance(placement, Partial):
            pieces = [
                piece if part.placements[m] == placement else as_partial(piece, placement, mesh, m)
                for piece, part in zip(pieces, parts, strict=True)
            ]
    return wrap_new(torch.cat(pieces, dim), mesh, placements, meta)


def _common_placements(parts: Sequence[DTensor]) -> tuple[Placement, ...]:
    """The most sharded input's placements, plus other inputs' Shard or Partial where it fits."""
    first = parts[0].placements
    if all(part.placements == first for part in parts):
        return first
    parts = sorted(
        parts,
        key=lambda part: (sum(sharded_dim(p) is None for p in part.placements), -int(part.numel())),
    )
    placements = list(parts[0].placements)
    for m in range(len(placements)):
        if sharded_dim(placements[m]) is not None:
            continue
        others = [part.placements[m] for part in parts]
        shards = [p for p in others if type(p) is Shard and p.dim not in sharded_dims(placements)]
        partials = {p for p in others if p.is_partial()}
        if shards and not is_interleaved(placements, parts[0].device_mesh.shape):
            placements[m] = shards[0]
        else:
            placements[m] = partials.pop() if len(partials) == 1 else Replicate()
    # DTensor has no meaning for two kinds of Partial on one tensor.
    if len({p for p in placements if p.is_partial()}) > 1:
        return replicating(placements, partials=())
    return tuple(placements)


def _only_partials_of(
    target: Sequence[Placement], placements: Sequence[Placement]
) -> tuple[Placement, ...]:
    pairs = zip(target, placements, strict=True)
    return tuple(Replicate() if p.is_partial() and p != kept else p for kept, p in pairs)
