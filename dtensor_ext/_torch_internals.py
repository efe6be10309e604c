"""Every private torch name that the library uses, and every difference between releases."""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from pkgutil import resolve_name
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Shard

SUPPORTED_VERSIONS = "2.11 to 2.16"

Op = Any  # an overload, such as torch.ops.aten.view.default
Spec = Any  # a DTensorSpec
Handler = Callable[..., object]  # takes the op, and then the op's own arguments

_required: list[str] = []


def _resolve(name: str) -> Any:
    try:
        return resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise RuntimeError(
            f"dtensor_ext supports torch {SUPPORTED_VERSIONS}. It needs "
            f"{name.replace(':', '.')}, which torch {torch.__version__} does not have."
        ) from error


def _require(name: str) -> Any:
    _required.append(name)
    return _resolve(name)


def check_private_names() -> None:
    for name in _required:
        _resolve(name)


def _ops(*names: str) -> list[Op]:
    return [_require(f"torch:ops.aten.{name}") for name in names]


_SPECS = "torch.distributed.tensor._dtensor_spec"
_DISPATCHER = "torch.distributed.tensor:DTensor._op_dispatcher"
_dispatcher = _require(_DISPATCHER)
_require(f"{_DISPATCHER}._custom_op_handlers")
_require(f"{_DISPATCHER}._dispatch_fast_path_python_tail")
_require(f"{_DISPATCHER}._allow_implicit_replication")
_require("torch.distributed.tensor:DTensor._local_tensor")
_require("torch.distributed.tensor:Partial._reduce_value")
_require("torch.distributed.tensor:Partial._reduce_shard_value")
_DTensorSpec = _require(f"{_SPECS}:DTensorSpec")
_TensorMeta = _require(f"{_SPECS}:TensorMeta")
_StridedShard = _require("torch.distributed.tensor.placement_types:_StridedShard")
_require(f"{_SPECS}:DTensorSpec.use_strided_shard_as_shard_order")
_shard_order = _require(f"{_SPECS}:DTensorSpec._maybe_convert_StridedShard_to_shard_order")
_Pending = _require("torch.distributed._functional_collectives:AsyncCollectiveTensor")
_all_reduce = _require("torch:ops._c10d_functional.all_reduce")
_all_to_all = _require("torch:ops._c10d_functional.all_to_all_single")
_wait = _require("torch:ops._c10d_functional.wait_tensor")
_disable_modes = _require("torch.utils._python_dispatch:_disable_current_modes")
_detect_fake_mode = _require("torch._guards:detect_fake_mode")
_disable_dynamo = _require("torch:_disable_dynamo")
_set_storage = _require("torch:_functionalize_unsafe_set")
_graph_task_id = _require("torch:_C._current_graph_task_id")
_COMPOSITE = _require("torch:_C.DispatchKey.CompositeImplicitAutograd")
is_known = _require("torch.fx.experimental.symbolic_shapes:guard_or_false")
# For tiletune's planner, so that the project keeps its private names in one place.
FakeTensorMode = _require("torch._subclasses.fake_tensor:FakeTensorMode")
TorchDispatchMode = _require("torch.utils._python_dispatch:TorchDispatchMode")
foreach_norm = _require("torch:_foreach_norm")
foreach_mul_ = _require("torch:_foreach_mul_")

# Older releases know a strided shard only as FSDP x TP makes it. They cannot redistribute an
# interleaved one, and transposing a tensor leaves its strided shards on the wrong dim.
HAS_INTERLEAVED_SHARDS = torch.__version__ >= "2.14"
PERMUTE_OPS = (
    [] if HAS_INTERLEAVED_SHARDS else _ops("permute.default", "transpose.int", "t.default")
)

# Each op, and whether its result is meant to alias its input.
VIEW_OPS = {
    **dict.fromkeys(_ops("view.default"), True),
    **dict.fromkeys(_ops("_unsafe_view.default"), False),
}
SPLIT_OPS = {
    **dict.fromkeys(_ops("split.Tensor", "split_with_sizes.default"), True),
    **dict.fromkeys(_ops("unsafe_split.Tensor", "unsafe_split_with_sizes.default"), True),
    **dict.fromkeys(_ops("split_with_sizes_copy.default"), False),
}
FOREACH_OPS = _ops(
    *(
        f"_foreach_{name}.{overload}"
        for name in ("mul", "mul_", "div", "div_")
        for overload in ("Scalar", "ScalarList", "Tensor", "List")
    )
)
_FILTERS = {
    **{f"upsample_nearest{n}d": "nearest" for n in (1, 2, 3)},
    **{f"_upsample_nearest_exact{n}d": "nearest-exact" for n in (1, 2, 3)},
    "upsample_linear1d": "linear",
    "upsample_bilinear2d": "linear",
    "upsample_trilinear3d": "linear",
    "upsample_bicubic2d": "cubic",
    "_upsample_bilinear2d_aa": "antialiased linear",
    "_upsample_bicubic2d_aa": "antialiased cubic",
}
if hasattr(torch.ops.aten, "_upsample_lanczos2d_aa"):
    _FILTERS["_upsample_lanczos2d_aa"] = "antialiased lanczos"
INTERPOLATE_OPS = {_ops(f"{name}.default")[0]: kind for name, kind in _FILTERS.items()}
INTERPOLATE_BACKWARD_OPS = {
    _ops(f"{name}_backward.default")[0]: kind for name, kind in _FILTERS.items()
}
# Autograd breaks these into the ops above. Under inference mode they reach DTensor whole.
COMPOSITE_OPS = _ops(
    *(f"{name}.vec" for name in _FILTERS),
    *(f"{name}.default" for name in ("reshape", "reshape_as", "view_as", "expand_as", "ravel")),
    *("flatten.using_ints", "unflatten.int", "chunk.default", "split.sizes", "pad.default"),
    "narrow.default",
)


class Meta(NamedTuple):
    """What a DTensor says of the whole tensor."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype


def meta_of(tensor: Tensor) -> Meta:
    return Meta(tensor.shape, tensor.stride(), tensor.dtype)


def infer(op: Op, tensors: Meta | tuple[Meta, ...], *args: object) -> Any:
    """The Meta, or list of them, that plain torch gives for whole tensors. Raises as it does."""
    args = tuple(tuple(arg) if isinstance(arg, list) else arg for arg in args)
    try:
        hash((tensors, args))
    except TypeError:  # symbolic sizes
        fake_mode = _detect_fake_mode()
        with _disable_modes(), fake_mode:
            return _run_without_data(op, tensors, args)
    return _infer_static(op, tensors, args)


@lru_cache(maxsize=4096)
def _infer_static(op: Op, tensors: Meta | tuple[Meta, ...], args: tuple[object, ...]) -> Any:
    with _disable_modes():
        return _run_without_data(op, tensors, args)


def _run_without_data(op: Op, tensors: Meta | tuple[Meta, ...], args: tuple[object, ...]) -> Any:
    def empty(meta: Meta) -> Tensor:
        return torch.empty_strided(meta.shape, meta.stride, dtype=meta.dtype, device="meta")

    result = op(empty(tensors) if isinstance(tensors, Meta) else list(map(empty, tensors)), *args)
    return meta_of(result) if isinstance(result, Tensor) else list(map(meta_of, result))


def local_of(tensor: DTensor) -> Tensor:
    """The shard itself. `to_local()` would go through autograd."""
    return tensor._local_tensor


def storage_of(local: Tensor) -> torch.UntypedStorage:
    return (cast(Any, local).elem if isinstance(local, _Pending) else local).untyped_storage()


def make_spec(mesh: DeviceMesh, placements: tuple[Placement, ...], meta: Meta) -> Spec:
    tensor_meta = _TensorMeta(torch.Size(meta.shape), meta.stride, meta.dtype)
    # On several mesh dims, DTensor must be told when a strided shard is not an order.
    is_interleaved = (
        len(placements) > 1
        and any(isinstance(placement, _StridedShard) for placement in placements)
        and _shard_order(placements, mesh) is None
    )
    if is_interleaved:
        return _DTensorSpec(mesh, placements, tensor_meta, use_strided_shard_as_shard_order=False)
    return _DTensorSpec(mesh, placements, tensor_meta)


def from_spec(local: Tensor, spec: Spec) -> DTensor:
    """Make a DTensor below autograd."""
    return DTensor(local, spec, requires_grad=False)


def wrap(local: Tensor, mesh: DeviceMesh, placements: tuple[Placement, ...], meta: Meta) -> DTensor:
    return from_spec(local, make_spec(mesh, placements, meta))


def declare_alias(view: DTensor, base: DTensor) -> DTensor:
    """Give the wrappers one storage, which is how torch.compile tells that they alias."""
    _set_storage(view, base)
    return view


def sharded_dim(placement: Placement) -> int | None:
    if isinstance(placement, (Shard, _StridedShard)):
        return cast(int, placement.dim)
    return None


def split_factor(placement: Placement) -> int:
    return int(placement.split_factor) if isinstance(placement, _StridedShard) else 1


def shard(dim: int, split_factor: int = 1) -> Placement:
    if split_factor == 1:
        return Shard(dim)
    return cast(Placement, _StridedShard(dim, split_factor=int(split_factor)))


def is_special_partial(placement: Placement) -> bool:
    """More is pending than a reduction: a norm's root, or a row-wise embedding's mask."""
    return isinstance(placement, Partial) and type(placement) is not Partial


def reduce_partial(
    local: Tensor, partial: Partial, mesh: DeviceMesh, mesh_dim: int, onto: Placement
) -> Tensor:
    """All-reduce, or reduce-scatter if `onto` is a Shard."""
    if isinstance(onto, Shard):
        reduced = partial._reduce_shard_value(local, mesh, mesh_dim, onto)
    else:
        reduced = partial._reduce_value(local.contiguous(), mesh, mesh_dim)
    return cast(Tensor, cast(Any, reduced).wait()) if isinstance(reduced, _Pending) else reduced


def all_reduce(tensor: Tensor, reduce_op: str, group: ProcessGroup) -> Tensor:
    return cast(Tensor, _wait(_all_reduce(tensor, reduce_op, group.group_name)))


def all_to_all(
    outgoing: Tensor, receive_sizes: Sequence[int], send_sizes: Sequence[int], group: ProcessGroup
) -> Tensor:
    return cast(Tensor, _wait(_all_to_all(outgoing, receive_sizes, send_sizes, group.group_name)))


def in_backward() -> bool:
    return bool(_graph_task_id() != -1)


def replicates_implicitly() -> bool:
    return bool(_dispatcher._allow_implicit_replication)


def decompose(op: Op, *args: object, **kwargs: object) -> object:
    """Run the op's C++ composite. `op.decompose` prefers Python ones, which index and gather."""
    return op._op_dk(_COMPOSITE, *args, **kwargs)


def is_mutating(op: Op) -> bool:
    return bool(op._schema.is_mutable)


def written_by(op: Op, args: Sequence[object], kwargs: dict[str, object]) -> Iterator[DTensor]:
    """The DTensors whose values the call changes."""
    if torch.Tag.inplace_view in op.tags:
        return
    for position, parameter in enumerate(op._schema.arguments):
        if parameter.alias_info is not None and parameter.alias_info.is_write:
            value = args[position] if position < len(args) else kwargs.get(parameter.name)
            values = value if isinstance(value, (list, tuple)) else [value]
            yield from (tensor for tensor in values if isinstance(tensor, DTensor))


def hook_dispatcher(
    handlers: dict[Op, Handler], after_write: Callable[[Op, Any, Any], None]
) -> Callable[[], None]:
    """Route ops to `handlers`, and report other in-place and out= calls. Returns the undo.

    The dispatcher asks this table before its caches, so those need no clearing. A sharding
    strategy could not do this work: it picks placements, and cannot move rows between ranks.
    """
    table = _dispatcher._custom_op_handlers
    replaced = {op: table[op] for op in handlers if op in table}
    finish = _dispatcher._dispatch_fast_path_python_tail

    def entry(handler: Handler) -> Any:
        # Dynamo would otherwise compile the handler itself when eager code calls it.
        return _disable_dynamo(lambda op, args, kwargs: handler(op, *args, **kwargs))

    @_disable_dynamo  # type: ignore[untyped-decorator]
    def report_and_finish(op: Op, args: Any, kwargs: Any, *rest: object) -> object:
        after_write(op, args, kwargs)
        return finish(op, args, kwargs, *rest)

    def undo() -> None:
        for op in handlers:
            del table[op]
        table.update(replaced)
        del _dispatcher._dispatch_fast_path_python_tail

    table.update({op: entry(handler) for op, handler in handlers.items()})
    _dispatcher._dispatch_fast_path_python_tail = report_and_finish
    return undo
