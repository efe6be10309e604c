"""Constant padding, and cropping by negative pads. Its backward is another constant pad."""

from collections.abc import Sequence

from torch.distributed.tensor import DTensor, Partial

from dtensor_ext._exchange import Window, fetch, own_slice
from dtensor_ext._layout import Layout, length, sharded_dims, slice_shape, within
from dtensor_ext._redistribute import neutral_term
from dtensor_ext._results import is_outside_mesh, placeholder, wrap_new
from dtensor_ext._torch_internals import Op, local_of, meta_of
from dtensor_ext.windows._operands import reduce_special
from dtensor_ext.windows._torch_internals import infer


def constant_pad(op: Op, tensor: DTensor, pad: Sequence[int], value: float = 0) -> DTensor:
    tensor = reduce_special(tensor)
    mesh, placements, local = tensor.device_mesh, tensor.placements, local_of(tensor)
    meta = infer(op, meta_of(tensor), pad)
    if is_outside_mesh(tensor):
        return placeholder(tensor, placements, meta)

    # For a Partial sum, only the first rank pads with `value`, so that the terms add up to it.
    for m, placement in enumerate(placements):
        term = neutral_term(placement, mesh, m) if isinstance(placement, Partial) else None
        if term is not None:
            value = term

    pads = {tensor.ndim - 1 - i: (pad[2 * i], pad[2 * i + 1]) for i in range(len(pad) // 2)}
    if local.numel() and all(pads.get(dim, (0, 0)) == (0, 0) for dim in sharded_dims(placements)):
        return wrap_new(op(local, pad, value), mesh, placements, meta)

    layout = Layout.of(tensor)
    slices = layout.resized(meta.shape).slices
    lefts = [int(pads.get(dim, (0, 0))[0]) for dim in range(tensor.ndim)]
    wanted = [
        tuple(
            within(r, left, left + n)
            for r, left, n in zip(indices, lefts, layout.shape, strict=True)
        )
        for indices in slices
    ]
    (inner,) = fetch(mesh, [local], [Window.onto(layout, wanted)])
    indices = own_slice(mesh, slices)
    if not inner.numel():
        return wrap_new(local.new_full(slice_shape(indices), value), mesh, placements, meta)
    local_pad = []
    for dim in reversed(range(tensor.ndim)):
        before = length(within(indices[dim], 0, lefts[dim]))
        local_pad += [before, length(indices[dim]) - before - inner.size(dim)]
    return wrap_new(op(inner, local_pad, value), mesh, placements, meta)
