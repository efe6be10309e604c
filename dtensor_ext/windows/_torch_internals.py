"""The private torch names that only the windows use: the dispatcher's, and the compiler's."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from dtensor_ext._ops import FILTERS, FOREACH
from dtensor_ext._torch_internals import HAS_INTERLEAVED_SHARDS, Meta, Op, PrivateNames, meta_of

Handler = Callable[..., object]  # takes the op, and then the op's own arguments

_DISPATCHER = "torch.distributed.tensor:DTensor._op_dispatcher"
NAMES = PrivateNames(
    "its windows, which install(windows=False) leaves out",
    dispatcher=_DISPATCHER,
    handlers=f"{_DISPATCHER}._custom_op_handlers",
    op_names="torch:_C._dispatch_get_all_op_names",
    implicit_replication=f"{_DISPATCHER}._allow_implicit_replication",
    disable_modes="torch.utils._python_dispatch:_disable_current_modes",
    detect_fake_mode="torch._guards:detect_fake_mode",
    disable_dynamo="torch:_disable_dynamo",
    set_storage="torch:_functionalize_unsafe_set",
    graph_task_id="torch:_C._current_graph_task_id",
    composite="torch:_C.DispatchKey.CompositeImplicitAutograd",
)


def _ops(*names: str) -> list[Op]:
    return [NAMES.op(name) for name in names]


PERMUTE_OPS = (
    [] if HAS_INTERLEAVED_SHARDS else _ops("permute.default", "transpose.int", "t.default")
)

# Each op, and whether its result is meant to alias its input.
VIEW_OPS = {NAMES.op("view.default"): True, NAMES.op("_unsafe_view.default"): False}
SPLIT_OPS = {
    **dict.fromkeys(_ops("split.Tensor", "split_with_sizes.default"), True),
    **dict.fromkeys(_ops("unsafe_split.Tensor", "unsafe_split_with_sizes.default"), True),
    NAMES.op("split_with_sizes_copy.default"): False,
}
FOREACH_OPS = _ops(*FOREACH)
INTERPOLATE_OPS = {NAMES.op(f"{name}.default"): kind for name, kind in FILTERS.items()}
INTERPOLATE_BACKWARD_OPS = {NAMES.op(f"{op}_backward.default"): FILTERS[op] for op in FILTERS}
# Autograd decomposes these into the ops above. Under inference mode they reach DTensor as they are.
COMPOSITE_OPS = _ops(
    *(f"{name}.vec" for name in FILTERS),
    *(f"{name}.default" for name in ("reshape", "reshape_as", "view_as", "expand_as", "ravel")),
    *("flatten.using_ints", "unflatten.int", "chunk.default", "split.sizes", "pad.default"),
    "narrow.default",
)


def infer(op: Op, tensors: Meta | tuple[Meta, ...], *args: object) -> Any:
    """Run `op` on meta tensors of the global shapes. Returns the Meta of each output."""
    args = tuple(tuple(arg) if isinstance(arg, list) else arg for arg in args)
    try:
        hash((tensors, args))
    except TypeError:  # symbolic sizes
        fake_mode = NAMES.detect_fake_mode()
        with NAMES.disable_modes(), fake_mode:
            return _run_without_data(op, tensors, args)
    return _infer_static(op, tensors, args)


@lru_cache(maxsize=4096)
def _infer_static(op: Op, tensors: Meta | tuple[Meta, ...], args: tuple[object, ...]) -> Any:
    with NAMES.disable_modes():
        return _run_without_data(op, tensors, args)


def _run_without_data(op: Op, tensors: Meta | tuple[Meta, ...], args: tuple[object, ...]) -> Any:
    def empty(meta: Meta) -> Tensor:
        return torch.empty_strided(meta.shape, meta.stride, dtype=meta.dtype, device="meta")

    result = op(empty(tensors) if isinstance(tensors, Meta) else list(map(empty, tensors)), *args)
    return meta_of(result) if isinstance(result, Tensor) else list(map(meta_of, result))


def declare_alias(view: DTensor, base: DTensor) -> DTensor:
    """Give the wrappers one storage, which is how torch.compile tells that they alias."""
    NAMES.set_storage(view, base)
    return view


def in_backward() -> bool:
    return bool(NAMES.graph_task_id() != -1)


def replicates_implicitly() -> bool:
    return bool(NAMES.dispatcher._allow_implicit_replication)


def decompose(op: Op, *args: object, **kwargs: object) -> object:
    """Run the op's C++ composite. `op.decompose` prefers Python ones, which index and gather."""
    return op._op_dk(NAMES.composite, *args, **kwargs)


def is_mutating(op: Op) -> bool:
    return bool(op._schema.is_mutable)


def written_by(op: Op, args: Sequence[object], kwargs: dict[str, object]) -> Iterator[DTensor]:
    """The DTensors whose values the call changes."""
    for position, parameter in enumerate(op._schema.arguments):
        if parameter.alias_info is not None and parameter.alias_info.is_write:
            value = args[position] if position < len(args) else kwargs.get(parameter.name)
            values = value if isinstance(value, (list, tuple)) else [value]
            yield from (tensor for tensor in values if isinstance(tensor, DTensor))


@cache
def _mutating_ops() -> list[Op]:
    names = [n.removeprefix("aten::") for n in NAMES.op_names() if n.startswith("aten::")]
    ops = _ops(*(name if "." in name else f"{name}.default" for name in names))
    return [op for op in ops if is_mutating(op) and torch.Tag.inplace_view not in op.tags]


def hook_dispatcher(
    handlers: dict[Op, Handler], before_write: Callable[[Op, Any, Any], None]
) -> Callable[[], None]:
    """Route ops to `handlers`, and call `before_write` for other in-place and out= ops.

    Returns a function that undoes this. Both use DTensor's custom op handlers, which take
    precedence over its caches. A strategy could not do this: it only picks placements.
    """
    table = NAMES.dispatcher._custom_op_handlers
    stock = dict(table)

    def check_and_dispatch(op: Op, *args: object, **kwargs: object) -> object:
        before_write(op, args, kwargs)
        if op in stock:
            return stock[op](op, args, kwargs)
        table.pop(op, None)  # DTensor has no other way to ask for its default dispatch
        try:
            return op(*args, **kwargs)
        finally:
            table[op] = ours[op]

    def entry(handler: Handler) -> Any:
        # Dynamo would otherwise compile the handler itself when eager code calls it.
        return NAMES.disable_dynamo(lambda op, args, kwargs: handler(op, *args, **kwargs))

    def undo() -> None:
        for op in ours:
            del table[op]
        table.update(stock)

    ours = dict.fromkeys(_mutating_ops(), entry(check_and_dispatch))
    ours |= {op: entry(handler) for op, handler in handlers.items()}
    table.update(ours)
    return undo
