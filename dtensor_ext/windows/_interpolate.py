"""F.interpolate and its backward, with torch's own kernels, so that they round as when unsharded.

A kernel cannot be told that its input starts at a row offset. A rank that holds a band of rows
therefore copies its window into full-size zeros, a few channel planes at a time, and keeps its own
output rows. More ranks reduce communication and memory, but not the computation per plane.
"""

from collections.abc import Callable, Sequence
from itertools import product
from math import prod
from typing import Any, cast

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from dtensor_ext._exchange import Window, copy_common, fetch, own_slice
from dtensor_ext._layout import (
    LINEAR,
    Layout,
    Runs,
    ShardSlice,
    join,
    replicating,
    sharded_dims,
    slice_shape,
)
from dtensor_ext._redistribute import reshard
from dtensor_ext._results import is_outside_mesh, memory_format, placeholder, wrap_new
from dtensor_ext._rounding import ODD_CHANNELS, has_two_kernels, is_small, lanes_of
from dtensor_ext._torch_internals import Meta, Op, local_of, meta_of
from dtensor_ext.windows._operands import reduce_special
from dtensor_ext.windows._taps import Axis, rows_read, rows_reading
from dtensor_ext.windows._torch_internals import INTERPOLATE_BACKWARD_OPS, INTERPOLATE_OPS, infer

_MIN_CANVAS_BYTES = 1 << 20


def interpolate(op: Op, tensor: DTensor, output_size: Sequence[int], *options: Any) -> DTensor:
    kind = INTERPOLATE_OPS[op]
    meta = infer(op, meta_of(tensor), output_size, *options)

    def rows_needed(dim: int, rows: Runs) -> Runs:
        if kind.startswith("antialiased") and output_size[-1] == 1 and dim == 2 and rows:
            # For a one-column output, torch's CPU kernel repeats the first row.
            rows = join([range(1), *rows])
        return rows_read(_axis(kind, dim, tensor.shape, meta.shape, options), rows)

    def kernel(planes: Tensor) -> Tensor:
        is_odd_part = planes.size(1) == ODD_CHANNELS != tensor.size(1)
        if is_odd_part and has_two_kernels(kind, planes.ndim, planes.device.type):
            planes = torch.cat([planes, planes[:, :1]], dim=1)  # a 4th channel: see _rounding.py
            return cast(Tensor, op(planes, output_size, *options))[:, :-1]
        return cast(Tensor, op(planes, output_size, *options))

    source = reduce_special(tensor) if kind.startswith("nearest") else _reduce_nonlinear(tensor)
    return _resample(source, meta, kernel, rows_needed, _lanes(kind, tensor, output_size))


def interpolate_backward(
    op: Op, grad: DTensor, output_size: Sequence[int], input_size: Sequence[int], *options: Any
) -> DTensor:
    kind = INTERPOLATE_BACKWARD_OPS[op]
    return _resample(
        _reduce_nonlinear(grad),
        infer(op, meta_of(grad), output_size, input_size, *options),
        lambda planes: op(planes, output_size, [*planes.shape[:2], *input_size[2:]], *options),
        lambda dim, rows: rows_reading(_axis(kind, dim, input_size, grad.shape, options), rows),
        lanes=1,
    )


def _axis(
    kind: str, dim: int, shape: Sequence[int], new_shape: Sequence[int], options: Sequence[Any]
) -> Axis:
    """`options` is align_corners, except for nearest, and then any scale factors."""
    align_corners, *factors = (False, *options) if kind.startswith("nearest") else options
    factor = factors[dim - 2] if dim - 2 < len(factors) else None
    return Axis(kind, int(shape[dim]), int(new_shape[dim]), align_corners, factor)


def _reduce_nonlinear(tensor: DTensor) -> DTensor:
    """Reduce each Partial that does not commute with a weighted sum."""
    tensor = reduce_special(tensor)
    partials = LINEAR if tensor.is_floating_point() else ()
    return reshard(tensor, replicating(tensor.placements, partials=partials))


def _lanes(kind: str, tensor: DTensor, output_size: Sequence[int]) -> int:
    """The SIMD width in channels, if a channel's position affects its rounding. Otherwise 1."""
    channels = tensor.size(1)
    if not has_two_kernels(kind, tensor.ndim, tensor.device.type) or channels < ODD_CHANNELS:
        return 1
    is_contiguous = memory_format(meta_of(tensor)) == torch.contiguous_format
    if is_contiguous and not is_small(output_size) and channels != ODD_CHANNELS:
        return 1
    return lanes_of(tensor.dtype)


def _resample(
    tensor: DTensor,
    meta: Meta,
    kernel: Callable[[Tensor], Tensor],
    rows_needed: Callable[[int, Runs], Runs],
    lanes: int,
) -> DTensor:
    mesh, placements, local = tensor.device_mesh, tensor.placements, local_of(tensor)
    if is_outside_mesh(tensor):
        return placeholder(tensor, placements, meta)
    sharded = sharded_dims([p for m, p in enumerate(placements) if mesh.size(m) > 1])
    order = memory_format(meta_of(tensor))
    if sharded <= ({0, 1} if lanes == 1 else {0}):
        if local.numel():
            result = kernel(local.contiguous(memory_format=order))
        else:
            result = local.new_empty(*local.shape[:2], *meta.shape[2:])
        return wrap_new(result, mesh, placements, meta)

    source = Layout.of(tensor)
    target = source.resized(meta.shape)
    spatial = range(2, tensor.ndim)
    wanted = [
        (*new[:2], *(rows_needed(d, new[d]) if d in sharded else held[d] for d in spatial))
        for held, new in zip(source.slices, target.slices, strict=True)
    ]
    (window,) = fetch(mesh, [local], [Window.onto(source, wanted)])
    window_slice, indices = own_slice(mesh, wanted), own_slice(mesh, target.slices)
    result = torch.empty(
        slice_shape(indices),
        dtype=meta.dtype,
        device=local.device,
        memory_format=memory_format(meta),
    )

    plane, new_plane = source.shape[2:], target.shape[2:]
    budget = max(_MIN_CANVAS_BYTES // local.element_size(), result.numel() // 4)
    planes = max(budget // (prod(plane) + prod(new_plane)), 1)
    channel_blocks = _channel_blocks(indices[1], source.shape[1], planes, lanes)
    images = max(planes // max(map(len, channel_blocks), default=1), 1)
    batches = [run[i : i + images] for run in indices[0] for i in range(0, len(run), images)]
    for batch, channels in product(batches, channel_blocks) if result.numel() else ():
        shape = (len(batch), len(channels), *plane)
        canvas = torch.empty(shape, dtype=local.dtype, device=local.device, memory_format=order)
        copy_common(canvas.zero_(), _whole_planes(batch, channels, plane), window, window_slice)
        copy_common(result, indices, kernel(canvas), _whole_planes(batch, channels, new_plane))
    return wrap_new(result, mesh, placements, meta)


def _channel_blocks(mine: Runs, channels: int, at_most: int, lanes: int) -> list[range]:
    """Channel ranges that cover `mine`, aligned to the SIMD vectors of the unsharded tensor."""
    step = max(at_most // lanes, 1) * lanes
    blocks = []
    for run in mine:
        stop = min(-(-run.stop // lanes) * lanes, channels)
        for start in range(run.start // lanes * lanes, stop, step):
            end = min(start + step, stop)
            # Under 4 channels, the CPU would pick another kernel.
            is_few = lanes > 1 and end - start <= ODD_CHANNELS
            blocks.append(range(max(start - lanes, 0) if is_few else start, end))
    return blocks


def _whole_planes(batch: range, channels: range, plane: Sequence[int]) -> ShardSlice:
    return ((batch,), (channels,), *((range(size),) for size in plane))
