"""expand. Only growing a sharded dim of size 1 moves data: one rank has the row that all need."""

from collections.abc import Sequence

from torch.distributed.tensor import DTensor

from dtensor_ext._exchange import Window, fetch, my_box
from dtensor_ext._layout import Layout, box_shape, renumbered, sharded_dims
from dtensor_ext._results import is_outside_mesh, owned, stand_in
from dtensor_ext._torch_internals import Op, local_of, meta_of, wrap
from dtensor_ext.windows._operands import settled
from dtensor_ext.windows._torch_internals import declare_alias, infer
from dtensor_ext.windows._write_guard import guard


def expand(op: Op, tensor: DTensor, size: Sequence[int], *, implicit: bool = False) -> DTensor:
    source = settled(tensor)
    mesh, local, meta = source.device_mesh, local_of(source), infer(op, meta_of(source), size)
    added = len(size) - source.ndim
    placements = renumbered(source.placements, lambda dim: dim + added)
    if is_outside_mesh(source):
        return stand_in(source, placements, meta)

    cut = sharded_dims(placements)
    if source is tensor and all(meta.shape[dim] == source.size(dim - added) for dim in cut):
        local = op(local, [-1 if dim in cut else n for dim, n in enumerate(meta.shape)])
        return declare_alias(wrap(local, mesh, placements, meta), tensor)

    layout = Layout.of(source)
    target = Layout(tuple(map(int, meta.shape)), mesh.shape, placements)
    wanted = [
        tuple(
            (range(1),) if n == 1 and runs else runs
            for n, runs in zip(layout.shape, box[added:], strict=True)
        )
        for box in target.boxes
    ]
    window = Window.onto(layout, wanted)
    (rows,) = fetch(mesh, [local], [window])
    aliases = source is tensor and window.is_slice()
    rows = rows if aliases else owned(rows, local)
    result = wrap(op(rows, box_shape(my_box(mesh, target.boxes))), mesh, placements, meta)
    return declare_alias(result, tensor) if aliases else guard(result, tensor)
