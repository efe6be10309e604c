"""expand. It communicates only to grow a sharded dim of size 1, which a single rank holds."""

from collections.abc import Sequence

from torch.distributed.tensor import DTensor

from dtensor_ext._exchange import Window, fetch, own_slice
from dtensor_ext._layout import Layout, renumbered, sharded_dims, slice_shape
from dtensor_ext._results import is_outside_mesh, placeholder, unaliased
from dtensor_ext._torch_internals import Op, local_of, meta_of, wrap
from dtensor_ext.windows._operands import reduce_special
from dtensor_ext.windows._torch_internals import declare_alias, infer
from dtensor_ext.windows._write_guard import guard


def expand(op: Op, tensor: DTensor, size: Sequence[int], *, implicit: bool = False) -> DTensor:
    source = reduce_special(tensor)
    mesh, local, meta = source.device_mesh, local_of(source), infer(op, meta_of(source), size)
    added = len(size) - source.ndim
    placements = renumbered(source.placements, lambda dim: dim + added)
    if is_outside_mesh(source):
        return placeholder(source, placements, meta)

    sharded = sharded_dims(placements)
    if source is tensor and all(meta.shape[dim] == source.size(dim - added) for dim in sharded):
        local = op(local, [-1 if dim in sharded else n for dim, n in enumerate(meta.shape)])
        return declare_alias(wrap(local, mesh, placements, meta), tensor)

    layout = Layout.of(source)
    target = Layout(tuple(map(int, meta.shape)), mesh.shape, placements)
    wanted = [
        tuple(
            (range(1),) if n == 1 and runs else runs
            for n, runs in zip(layout.shape, indices[added:], strict=True)
        )
        for indices in target.slices
    ]
    window = Window.onto(layout, wanted)
    (rows,) = fetch(mesh, [local], [window])
    aliases = source is tensor and window.is_view()
    rows = rows if aliases else unaliased(rows, local)
    result = wrap(op(rows, slice_shape(own_slice(mesh, target.slices))), mesh, placements, meta)
    return declare_alias(result, tensor) if aliases else guard(result, tensor)
