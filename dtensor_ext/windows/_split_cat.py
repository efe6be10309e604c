"""split, its backward cat, and cat's backward slice. Pieces of a sharded dim stay sharded."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate, pairwise

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from dtensor_ext._exchange import Window, copy_common, fetch, my_box
from dtensor_ext._layout import (
    Layout,
    box_shape,
    is_interleaved,
    join,
    replicating,
    select,
    sharded_dims,
    with_runs,
    within,
)
from dtensor_ext._redistribute import as_term, moved
from dtensor_ext._results import contiguous_meta, fresh, is_outside_mesh, owned, stand_in
from dtensor_ext._torch_internals import Meta, Op, is_known, local_of, meta_of, sharded_dim, wrap
from dtensor_ext.windows._operands import on_mesh, settled
from dtensor_ext.windows._torch_internals import SPLIT_OPS, declare_alias, infer
from dtensor_ext.windows._write_guard import guard


def split(op: Op, tensor: DTensor, sizes: int | Sequence[int], dim: int = 0) -> list[DTensor]:
    source = settled(tensor)
    metas = infer(op, meta_of(source), sizes, dim)
    dim %= source.ndim
    if is_outside_mesh(source):
        return [stand_in(source, source.placements, meta) for meta in metas]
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
    source = settled(tensor)
    meta, local = infer(op, meta_of(source), dim, start, end, step), local_of(source)
    dim %= source.ndim
    if is_outside_mesh(source):
        return stand_in(source, source.placements, meta)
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
    grad = settled(grad)
    mesh, placements, local = grad.device_mesh, grad.placements, local_of(grad)
    meta = infer(op, meta_of(grad), shape, dim, start, end, step)
    dim %= grad.ndim
    if is_outside_mesh(grad):
        return stand_in(grad, placements, meta)
    if dim not in sharded_dims(placements):
        local_shape = [*local.shape[:dim], shape[dim], *local.shape[dim + 1 :]]
        return fresh(op(local, local_shape, dim, start, end, step), mesh, placements, meta)

    layout, rows = Layout.of(grad), range(shape[dim])[start:end:step]

    def taken(run: range) -> range:
        return range(bisect_left(rows, run.start), bisect_left(rows, run.stop))

    boxes = layout.resized(shape).boxes
    wanted = [with_runs(box, dim, join(map(taken, box[dim]))) for box in boxes]
    (window,) = fetch(mesh, [local], [Window.onto(layout, wanted)])
    box, window_box = my_box(mesh, boxes), my_box(mesh, wanted)
    result = local.new_zeros(box_shape(box))
    copy_common(result, box, window, with_runs(box, dim, select(rows, window_box[dim])))
    return fresh(result, mesh, placements, meta)


def _take(tensor: DTensor, dim: int, selections: list[range]) -> list[tuple[Tensor, bool]]:
    """This rank's shard of each selection of rows, and whether it is a view on every rank."""
    layout, windows = Layout.of(tensor), []
    for rows in selections:
        shape = (*layout.shape[:dim], len(rows), *layout.shape[dim + 1 :])
        boxes = layout.resized(shape).boxes
        wanted = [with_runs(box, dim, select(rows, box[dim])) for box in boxes]
        windows.append(Window.onto(layout, wanted))
    pieces = fetch(tensor.device_mesh, [local_of(tensor)] * len(windows), windows)
    return [(piece, window.is_slice()) for piece, window in zip(pieces, windows, strict=True)]


def _piece_of(
    tensor: DTensor, source: DTensor, meta: Meta, local: Tensor, aliases: bool, is_view: bool
) -> DTensor:
    mesh, placements = source.device_mesh, source.placements
    if is_view and aliases and source is tensor:
        return declare_alias(wrap(local, mesh, placements, meta), tensor)
    dense = contiguous_meta(meta.shape, meta.dtype)
    copy = wrap(owned(local, local_of(source)), mesh, placements, dense)
    return guard(copy, tensor) if is_view else copy


def cat(op: Op, tensors: Sequence[Tensor], dim: int = 0) -> DTensor:
    mesh = next(tensor.device_mesh for tensor in tensors if isinstance(tensor, DTensor))
    parts = [settled(on_mesh(tensor, mesh, op)) for tensor in tensors]
    meta = infer(op, tuple(map(meta_of, parts)), dim)
    # torch.cat skips a tensor of shape (0,) among tensors of any other rank.
    parts = [part for part in parts if part.ndim == len(meta.shape)]
    dim %= len(meta.shape)
    placements = _common_placements(parts)
    if is_outside_mesh(parts[0]):
        return stand_in(parts[0], placements, meta)

    if dim not in sharded_dims(placements) and all(p.placements == placements for p in parts):
        local = op([local_of(part) for part in parts], dim)
        return fresh(local.to(meta.dtype), mesh, placements, meta)

    parts = [moved(part, _only_partials_of(placements, part.placements)) for part in parts]
    boxes = Layout(tuple(map(int, meta.shape)), mesh.shape, placements).boxes
    windows, start = [], 0
    for layout in map(Layout.of, parts):
        stop = start + layout.shape[dim]
        wanted = [with_runs(box, dim, within(box[dim], start, stop)) for box in boxes]
        windows.append(Window.onto(layout, wanted))
        start = stop
    pieces = fetch(mesh, [local_of(part).to(meta.dtype) for part in parts], windows)
    for m, placement in enumerate(placements):
        if isinstance(placement, Partial):
            pieces = [
                piece if part.placements[m] == placement else as_term(piece, placement, mesh, m)
                for piece, part in zip(pieces, parts, strict=True)
            ]
    return fresh(torch.cat(pieces, dim), mesh, placements, meta)


def _common_placements(parts: Sequence[DTensor]) -> tuple[Placement, ...]:
    """Follow the most sharded part. Where it is not sharded: another's Shard, or else Partial."""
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
