"""The strategies alone: that the propagator chooses them, and only where torch needs them."""

from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor._op_schema import OpSchema, OpSpec, OpStrategy

import dtensor_ext
from benchmarks.traffic import Traffic
from dtensor_ext.strategies._torch_internals import Strategy
from tests.dtensor_ext.harness import (
    as_list,
    assert_matches,
    distribute,
    has_windows,
    on_mesh,
    randn,
)

aten = torch.ops.aten
PROPAGATOR = DTensor._op_dispatcher.sharding_propagator
WHOLE = Replicate()
IS_OLD = torch.__version__ < "2.14"


def bilinear(x):
    return F.interpolate(x, (9, 9), mode="bilinear")


def resize_grad(grad):
    return aten.upsample_bilinear2d_backward(grad, [5, 5], [*grad.shape[:2], 3, 3], False)


def factors_for(x):
    factors = torch.arange(6, dtype=x.dtype).view(2, 3)
    return [distribute(factors, x.device_mesh, [WHOLE]) if isinstance(x, DTensor) else factors]


def scale_in_place(x):
    torch._foreach_mul_([x], factors_for(x))
    return x


def scale_a_row(x):
    return torch._foreach_mul([x], factors_for(x))[0]


# Calls that stock torch gets wrong on 4 ranks, or gathers for: the op, its input and its result.
BEYOND_STOCK = [
    (aten.expand.default, lambda x: x.expand(4, 5, 8), (4, 1, 8), Shard(1), WHOLE),
    (aten.view.default, lambda x: x.view(-1, 3), (5, 3, 3), Shard(0), WHOLE),
]
if not IS_OLD:
    BEYOND_STOCK += [
        (aten.upsample_bilinear2d.default, bilinear, (1, 5, 5, 5), Shard(1), WHOLE),
        (aten._foreach_mul_.List, scale_in_place, (2, 3), Shard(0), Shard(0)),
    ]
else:
    BEYOND_STOCK += [
        (aten.upsample_bilinear2d.default, bilinear, (4, 1, 5, 5), Shard(0), Shard(0)),
        (aten.upsample_bilinear2d_backward.default, resize_grad, (1, 8, 5, 5), Shard(1), Shard(1)),
        (aten._foreach_mul.List, scale_a_row, (1, 3), Shard(0), WHOLE),
        (aten.constant_pad_nd.default, lambda x: F.pad(x, (1, 1)), (4, 3), Shard(0), Shard(0)),
    ]


def ops_asked(function, *args):
    """The result, and the ops for which the propagator called one of our strategies."""
    with patch.object(Strategy, "__call__", autospec=True, side_effect=Strategy.__call__) as calls:
        result = function(*args)
    return result, {call.args[1].op for call in calls.call_args_list}


def choose_ours(mesh):
    assert not has_windows()
    for op, function, shape, placement, expected in BEYOND_STOCK:
        full = randn(*shape)
        output, asked = ops_asked(function, distribute(full, mesh, [placement]))
        assert op in asked
        assert output.placements == (expected,)
        assert_matches(output, function(full), exact=True)


def test_the_propagator_chooses_our_strategies(ranks):
    on_mesh(ranks, (4,), choose_ours, windows=False)


def fails_on_stock(mesh):
    dtensor_ext.uninstall()
    failures = []
    for _, function, shape, placement, expected in BEYOND_STOCK:
        full = randn(*shape)
        try:
            output = function(distribute(full, mesh, [placement]))
            assert_matches(output, function(full))
            failures.append(output.placements != (expected,))
        except (AssertionError, RuntimeError):
            failures.append(True)
    return failures


def test_stock_torch_needs_them(ranks):
    by_case = zip(*on_mesh(ranks, (4,), fails_on_stock, windows=False), strict=True)
    assert [
        str(case[0]) for case, on in zip(BEYOND_STOCK, by_case, strict=True) if not any(on)
    ] == []


def leave_alone(mesh):
    x = distribute(randn(8, 6), mesh, [Shard(0)])
    _, asked = ops_asked(
        lambda: (
            torch._foreach_mul([torch.cat(F.pad(x, (1, 1)).t().split(3))[1:]], 2.0),
            resize_grad(distribute(randn(1, 4, 5, 5), mesh, [Shard(1)])),
        )
    )
    return asked


@pytest.mark.skipif(IS_OLD, reason="these rules are wrong in older releases")
def test_the_rules_that_torch_gets_right_stay_its_own(ranks):
    assert on_mesh(ranks, (2,), leave_alone, windows=False) == [set(), set()]


def stay_in_place(mesh):
    image = randn(3, 32, 6, 4)
    for placement, function in [
        (Shard(0), bilinear),
        (Shard(1), bilinear),
        (Partial(), bilinear),
        (Shard(1), partial(F.interpolate, size=(7, 7), mode="bicubic", antialias=True)),
        (Shard(1), lambda x: x.split([1, 5], dim=2)),
        (Shard(1), lambda x: torch.cat([x, x], dim=3)[:, :, 1:]),
        (Shard(2), partial(F.pad, pad=(1, -2), value=3.0)),
        (Shard(0), lambda x: x.view(3, -1, 2)),
        (Shard(1), lambda x: x.view(3, 4, -1)),
        (Partial(), lambda x: x.view(-1).expand(2, -1)),
        (Shard(3), lambda x: torch._foreach_div([x, x], [x, x])),
    ]:
        placements = (placement,) * mesh.ndim
        tensor = distribute(image, mesh, placements).requires_grad_()
        with Traffic() as traffic:
            outputs = as_list(function(tensor))
            if not placement.is_partial():
                torch.autograd.backward(outputs, [output.detach() for output in outputs])
        assert traffic.collectives == 0, (placement, function)
        assert all(output.placements == placements for output in outputs), (placement, function)


def test_what_an_op_does_not_touch_stays_in_place_with_no_traffic(ranks):
    on_mesh(ranks, (2,), stay_in_place, windows=False)


def compile_a_view(mesh):
    def function(x):
        return x.view(-1, 1, 3).expand(-1, 2, -1).sin()

    full = randn(5, 3, 3)
    compiled = torch.compile(function, backend="eager", fullgraph=True)
    output, asked = ops_asked(compiled, distribute(full, mesh, [Shard(0)]))
    assert {aten.view.default, aten.expand.default} <= asked
    assert_matches(output, function(full))

    local = randn(3, 5, 8)
    torch._dynamo.mark_dynamic(local, 1)  # which raises if a rule makes the size constant
    compiled = torch.compile(
        lambda x: DTensor.from_local(x, mesh, [Shard(0)]).view(-1, 2, 4).expand(2, -1, -1, -1),
        backend="aot_eager",
        fullgraph=True,
    )
    assert torch.equal(compiled(local).to_local(), local.view(-1, 2, 4).expand(2, -1, -1, -1))


def test_torch_compile_sees_them(ranks):
    on_mesh(ranks, (2,), compile_a_view, windows=False)


def plan_ahead(mesh):
    specs = [distribute(randn(2, 32, 4, 4), mesh, [Shard(dim)])._spec for dim in range(3)]
    op = aten.upsample_bilinear2d.default
    schema = OpSchema(op, (OpStrategy(list(map(OpSpec, specs))), [8, 8], False), {})
    options = PROPAGATOR.op_strategy_funcs[op](schema).strategies
    assert [o.output_spec.placements for o in options] == [(Shard(0),), (Shard(1),), (WHOLE,)]
    is_free = [[cost == 0 for cost in option.redistribute_cost[0]] for option in options]
    assert is_free == [[True, False, False], [False, True, False], [False, False, False]]


def test_a_planner_gets_an_option_and_its_costs_for_each_placement_of_the_input(ranks):
    on_mesh(ranks, (2,), plan_ahead, windows=False)


def scale_a_maximum_in_place(mesh):
    tensor = distribute(randn(3, 3), mesh, [Partial("max")])
    with pytest.raises(RuntimeError, match="cannot reduce it in place"):
        torch._foreach_mul_([tensor], torch.tensor(-1.0))


def test_a_write_that_needs_a_reduction_first_is_refused_rather_than_lost(ranks):
    on_mesh(ranks, (2,), scale_a_maximum_in_place, windows=False)
