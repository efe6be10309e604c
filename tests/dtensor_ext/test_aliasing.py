"""A write through a view reaches its base, or raises. It is never lost."""

from contextlib import closing
from itertools import cycle, product

import pytest
import torch
from torch import nn
from torch.distributed.tensor import Shard

import dtensor_ext
from tests.dtensor_ext.harness import (
    all_placements,
    assert_matches,
    distribute,
    mesh_of,
    on_mesh,
    randn,
)
from tests.support.ranks import Ranks

VIEWS = [
    ((12, 4), lambda x: x.view(-1)),
    ((5, 3), lambda x: x.reshape(-1)),
    ((4, 6), lambda x: x.view(6, 4).view(2, 12).detach()),
    ((5, 4), lambda x: x.split([2, 3])[1]),
    ((5, 4), lambda x: x[1:]),
    ((1, 4), lambda x: x.expand(2, 4)[:1]),
]
WRITES = [
    lambda x: x.mul_(2),
    lambda x: torch._foreach_mul_([x], 2.0),
    lambda x: torch._foreach_neg_([x]),
    lambda x: torch.neg(x.clone(), out=x),
]


def write_through_views(mesh):
    outcomes = []
    cases = [
        (shape, view, placements)
        for shape, view in VIEWS
        for placements in all_placements(mesh, 2)
        if not any(placement.is_partial() for placement in placements)
    ]
    # Every way of writing on one mesh dim. On 2x2, they take turns.
    pairs = product(cases, WRITES) if mesh.ndim == 1 else zip(cases, cycle(WRITES))
    for (shape, view, placements), write in pairs:
        full = randn(*shape)
        base = distribute(full, mesh, placements)
        try:
            write(view(base))
            write(view(full))
            outcomes.append("written")
        except RuntimeError as error:
            assert "cannot reach the original" in str(error)
            outcomes.append("refused")
        assert_matches(base, full, exact=True)
    return outcomes


@pytest.mark.parametrize("shape", [(3,), (2, 2)], ids=str)
def test_all_ranks_write_to_the_base_or_all_refuse(ranks, shape):
    first, *others = on_mesh(ranks, shape, write_through_views)
    assert all(outcomes == first for outcomes in others)
    assert set(first) == {"written", "refused"}


def write_before_and_after_install(starts_installed):
    base = distribute(randn(5, 3), mesh_of((2,)), [Shard(0)])
    if starts_installed:
        dtensor_ext.install()
    base.add_(1)
    for _ in range(2):
        dtensor_ext.install()
        copy = base.view(-1)
        with pytest.raises(RuntimeError, match="cannot reach the original"):
            copy.add_(1)
        dtensor_ext.uninstall()
        copy.add_(1)


@pytest.mark.parametrize("starts_installed", [False, True])
def test_the_check_comes_and_goes_whenever_a_process_first_wrote(starts_installed):
    with closing(Ranks(2)) as new_ranks:
        new_ranks.run(write_before_and_after_install, starts_installed)


def write_where_nothing_is_lost(mesh):
    full = randn(5, 3)
    base = distribute(full, mesh, [Shard(0)])
    assert_matches(base.view(-1).clone().add_(1), full.view(-1) + 1)
    assert_matches(base.t().reshape(-1).add_(1), full.t().reshape(-1) + 1)  # copies in torch too

    parameter = nn.Parameter(base.clone().view(-1))  # its base is freed at once
    assert_matches(parameter.detach().add_(1), full.view(-1) + 1)

    seed = distribute(full.view(-1), mesh, [Shard(0)])
    base.requires_grad_()
    for _ in range(2):  # the second pass adds to the first one's gradient in place
        base.view(-1).backward(seed)
    assert_matches(base.grad.div_(2), full)


def test_clones_orphans_and_gradients_can_be_written(ranks):
    on_mesh(ranks, (2,), write_where_nothing_is_lost)
