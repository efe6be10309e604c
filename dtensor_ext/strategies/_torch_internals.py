"""The private torch names that only the strategies use: those of the sharding propagator."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from copy import copy
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch.distributed.tensor import Shard

from dtensor_ext._torch_internals import Meta, Op, PrivateNames, make_spec
from dtensor_ext.strategies._choice import Operand, Rule

_DTENSOR = "torch.distributed.tensor"
_PROPAGATOR = f"{_DTENSOR}:DTensor._op_dispatcher.sharding_propagator"
NAMES = PrivateNames(
    "its strategies",
    strategies=f"{_PROPAGATOR}.op_strategy_funcs",
    single_dim_strategies=f"{_PROPAGATOR}.op_single_dim_strategy_funcs",
    cache_keys=f"{_PROPAGATOR}.op_to_schema_info",
    shape_arguments=f"{_PROPAGATOR}.op_to_shape_and_stride_idx",
    clear_caches=f"{_DTENSOR}.debug:_clear_sharding_prop_cache",
    OpSpec=f"{_DTENSOR}._op_schema:OpSpec",
    OpStrategy=f"{_DTENSOR}._op_schema:OpStrategy",
    TupleStrategy=f"{_DTENSOR}._op_schema:TupleStrategy",
    RuntimeSchemaInfo=f"{_DTENSOR}._op_schema:RuntimeSchemaInfo",
    costs=f"{_DTENSOR}._ops.utils:generate_redistribute_costs",
)
_GATHERS_CONTIGUOUSLY = torch.__version__ >= "2.14"


class Strategy(NamedTuple):
    """Adapts a rule to the propagator's OpStrategy interface."""

    rule: Rule
    shape_argument: int | None = None  # index of a global shape argument, to be made local
    pieces: Callable[..., int] | None = None  # computes the length of the list that the op returns
    takes_list: bool = False
    is_foreach: bool = False  # the rule is called once per list element

    def __call__(self, schema: Any) -> Any:
        args, kwargs = schema.args_schema, schema.kwargs_schema
        if not self.is_foreach:
            return self._options(args, kwargs)
        count = len(args[0].children)
        columns = [a.children if isinstance(a, NAMES.TupleStrategy) else [a] * count for a in args]
        return NAMES.TupleStrategy([self._options(row, {}) for row in zip(*columns, strict=True)])

    def _options(self, args: Sequence[Any], kwargs: Mapping[str, object]) -> Any:
        """One OpSpec per strategy of the first input. Eager mode passes one, a planner many."""
        inputs = [i for arg in args for i in _members(arg) if isinstance(i, NAMES.OpStrategy)]
        options = []
        for first in inputs[0].strategies:
            held = [first.output_spec, *(other.strategies[0].output_spec for other in inputs[1:])]
            operands = [Operand(s.mesh, s.placements, Meta(*s.tensor_meta)) for s in held]
            call = _substituted(args, operands)
            choice = self.rule(*call, **kwargs)
            wanted = [
                copy(spec) if target == spec.placements else make_spec(x.mesh, target, x.meta)
                for spec, x, target in zip(held, operands, choice.inputs, strict=True)
            ]
            output = make_spec(operands[0].mesh, choice.output, None)
            options.append(
                NAMES.OpSpec(
                    output_specs=output if self.pieces is None else (output,) * self.pieces(*call),
                    input_specs=wanted,
                    redistribute_cost=list(map(NAMES.costs, inputs, wanted)),
                )
            )
        return NAMES.OpStrategy(options)

    def cache_key(self) -> Any:
        """The propagator's cache key must include every argument except a foreach op's scalars."""
        if self.is_foreach:
            return NAMES.RuntimeSchemaInfo(needs_pytree=True)
        return NAMES.RuntimeSchemaInfo(static_argnum=1, needs_pytree=self.takes_list)


def _members(arg: Any) -> Sequence[Any]:
    return arg.children if isinstance(arg, NAMES.TupleStrategy) else [arg]


def _substituted(args: Sequence[Any], operands: Sequence[Operand]) -> list[Any]:
    remaining = iter(operands)

    def substitute(arg: Any) -> Any:
        if isinstance(arg, NAMES.TupleStrategy):
            return list(map(substitute, arg.children))
        return next(remaining) if isinstance(arg, NAMES.OpStrategy) else arg

    return list(map(substitute, args))


def register_strategies(strategies: Mapping[Op, Strategy]) -> Callable[[], None]:
    """Returns a function that undoes this. The public `register_sharding` cannot be undone."""
    undo = ExitStack()

    def put(table: dict[Op, object], op: Op, value: object) -> None:
        if op in table:
            undo.callback(table.__setitem__, op, table.pop(op))
        if value is not None:
            table[op] = value
            undo.callback(table.pop, op)

    undo.callback(NAMES.clear_caches)
    for op, strategy in strategies.items():
        put(NAMES.single_dim_strategies, op, None)  # or the propagator would prefer it
        put(NAMES.strategies, op, strategy)
        put(NAMES.cache_keys, op, strategy.cache_key())
        if strategy.shape_argument is not None:
            put(NAMES.shape_arguments, op, strategy.shape_argument)
    if not _GATHERS_CONTIGUOUSLY:
        _make_gathers_contiguous(undo)
    NAMES.clear_caches()
    return undo.close


def _make_gathers_contiguous(undo: ExitStack) -> None:
    """Backport from torch 2.14. An uneven all-gather leaves gaps in memory, which break `view`."""
    unpad = NAMES.find(f"{_DTENSOR}:Shard._maybe_unpad_tensor")

    def unpad_and_close_gaps(*args: object) -> object:
        return unpad(*args).contiguous()

    undo.enter_context(patch.object(Shard, "_maybe_unpad_tensor", unpad_and_close_gaps))
