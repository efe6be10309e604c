"""Constant padding, and cropping by negative pads. Its backward is itself."""

from collections.abc import Sequence

from torch.distributed.tensor import DTensor, Partial

from dtensor_ext._exchange import Window, fetch, my_box
from dtensor_ext._layout import Layout, box_shape, length, sharded_dims, within
from dtensor_ext._redistribute import neutral_term
from dtensor_ext._results import fresh, is_outside_mesh, stand_in
from dtensor_ext._torch_internals import Op, local_of, meta_of
from dtensor_ext.windows._operands import settled
from dtensor_ext.windows._torch_internals import infer


def constant_pad(op: Op, tensor: DTensor, pad: Sequence[int], value: float = 0) -> DTensor:
    tensor = settled(tensor)
    mesh, placements, local = tensor.device_mesh, tensor.placements, local_of(tensor)
    meta = infer(op, meta_of(tensor), pad)
    if is_outside_mesh(tensor):
        return stand_in(tensor, placements, meta)

    # The terms of a Partial must reduce to the value, not each be it.
    for m, placement in enumerate(placements):
        term = neutral_term(placement, mesh, m) if isinstance(placement, Partial) else None
        if term is not None:
            value = term

    pads = {tensor.ndim - 1 - i: (pad[2 * i], pad[2 * i + 1]) for i in range(len(pad) // 2)}
    if local.numel() and all(pads.get(dim, (0, 0)) == (0, 0) for dim in sharded_dims(placements)):
        return fresh(op(local, pad, value), mesh, placements, meta)

    layout = Layout.of(tensor)
    boxes = layout.resized(meta.shape).boxes
    lefts = [int(pads.get(dim, (0, 0))[0]) for dim in range(tensor.ndim)]
    wanted = [
        tuple(
            within(r, left, left + n) for r, left, n in zip(box, lefts, layout.shape, strict=True)
        )
        for box in boxes
    ]
    (inner,) = fetch(mesh, [local], [Window.onto(layout, wanted)])
    box = my_box(mesh, boxes)
    if not inner.numel():
        return fresh(local.new_full(box_shape(box), value), mesh, placements, meta)
    local_pad = []
    for dim in reversed(range(tensor.ndim)):
        before = length(within(box[dim], 0, lefts[dim]))
        local_pad += [before, length(box[dim]) - before - inner.size(dim)]
    return fresh(op(inner, local_pad, value), mesh, placements, meta)
