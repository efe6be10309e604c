import sys
from importlib import import_module

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

import dtensor_ext
from tests.dtensor_ext.harness import assert_matches, distribute, on_mesh, randn
from tests.support.later_torch import hiding
from tests.support.ranks import process_context


def dispatcher_state():
    dispatcher = DTensor._op_dispatcher
    tail = dispatcher._dispatch_fast_path_python_tail.__code__
    return set(vars(dispatcher)), dict(dispatcher._custom_op_handlers), tail


def propagator_state():
    tables = vars(DTensor._op_dispatcher.sharding_propagator).items()
    return {name: dict(table) for name, table in tables if isinstance(table, dict)}


def install_and_uninstall(mesh):
    def stays_sharded():
        return distribute(randn(8), mesh, [Shard(0)]).split(4)[0].placements == (Shard(0),)

    dtensor_ext.uninstall()
    stock = dispatcher_state()
    for _ in range(2):
        assert not stays_sharded()
        dtensor_ext.install()
        once = dispatcher_state()
        dtensor_ext.install()
        assert dispatcher_state() == once != stock
        assert stays_sharded()
        dtensor_ext.uninstall()
        dtensor_ext.uninstall()
        assert dispatcher_state() == stock
    dtensor_ext.resize_position_table(distribute(randn(5, 2), mesh, [Shard(0)]), (3, 3))
    assert dispatcher_state() == stock


def test_install_twice_is_harmless_and_uninstall_restores_stock(ranks):
    on_mesh(ranks, (2,), install_and_uninstall)


def install_layer_by_layer(mesh):
    uneven = distribute(randn(5, 3, 3), mesh, [Shard(0)])
    dtensor_ext.uninstall()
    dispatcher, propagator = dispatcher_state(), propagator_state()
    for _ in range(2):  # the second time, the propagator's caches must not remember the first
        dtensor_ext.install(windows=False)
        assert dispatcher_state() == dispatcher
        assert propagator_state() != propagator
        assert uneven.view(-1, 3).placements == (Replicate(),)
        dtensor_ext.install()
        dtensor_ext.install(windows=False)
        assert uneven.view(-1, 3).placements == (Shard(0),)
        dtensor_ext.uninstall()
        assert (dispatcher_state(), propagator_state()) == (dispatcher, propagator)
        with pytest.raises(RuntimeError):
            uneven.view(-1, 3)


def test_the_strategies_leave_the_dispatcher_alone_and_can_be_undone(ranks):
    on_mesh(ranks, (2,), install_layer_by_layer)


def import_afresh():
    before = dispatcher_state(), propagator_state()
    with hiding(lambda path: True):
        for name in [name for name in sys.modules if name.startswith("dtensor_ext")]:
            del sys.modules[name]
        import_module("dtensor_ext")
    return (dispatcher_state(), propagator_state()) == before


def test_importing_changes_nothing_and_needs_no_private_name():
    with process_context().Pool(1) as pool:
        assert pool.apply(import_afresh)


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (DTensor, "_op_dispatcher"),
        (DTensor._op_dispatcher, "_custom_op_handlers"),
        (torch.distributed.tensor.placement_types, "_StridedShard"),
    ],
)
def test_a_moved_private_name_fails_with_the_supported_versions(monkeypatch, owner, name):
    monkeypatch.delattr(owner, name)
    with pytest.raises(RuntimeError, match=rf"supports torch 2\.11 to 2\.16\. It needs .*{name}"):
        dtensor_ext.install()


def use_part_of_the_world(mesh):
    def function(x):
        x = F.interpolate(x.view(1, 1, 5, 3), (7, 4), mode="bilinear").expand(2, -1, -1, -1)
        x = F.pad(torch.cat(x.split(3, dim=2)[::-1], dim=2), (0, 0, 1, 0))[:, :, 2:].reshape(-1)
        return torch._foreach_mul([x], [x])[0]

    pair, full = DeviceMesh("cpu", [1, 2]), randn(15)
    local = full.chunk(2)[mesh.get_rank() - 1]
    output = function(DTensor.from_local(local, pair, [Shard(0)], shape=full.shape, stride=(1,)))
    output = dtensor_ext.redistribute(output, [Replicate()])
    assert output.shape == function(full).shape
    if mesh.get_rank() == 0:
        assert output.to_local().numel() == 0
    else:
        assert_matches(output, function(full), exact=True)


def test_ranks_outside_the_mesh_get_shapes_and_no_data(ranks):
    on_mesh(ranks, (3,), use_part_of_the_world)


def call_wrongly(mesh):
    tensor = distribute(randn(5, 3), mesh, [Shard(0)])
    for function in [
        lambda x: x.view(4, 4),
        lambda x: x.t().view(-1),
        lambda x: x.split([2, 2]),
        lambda x: x.expand(6, 3),
        lambda x: F.pad(x, (0, 0, -3, -3)),
        lambda x: torch.cat([x, x.t()]),
        lambda x: torch.cat([x, randn(5, 3)]),
        lambda x: dtensor_ext.redistribute(x, [Shard(2)]),
        lambda x: dtensor_ext.redistribute(x, []),
    ]:
        with pytest.raises((RuntimeError, ValueError)):
            function(tensor)


def test_a_bad_call_raises_on_every_rank_before_any_collective(ranks):
    on_mesh(ranks, (2,), call_wrongly)
