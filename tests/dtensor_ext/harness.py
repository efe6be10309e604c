"""Sharding by hand, and comparing an op on a DTensor with plain torch on the full tensor."""

import logging
import os
from contextlib import nullcontext
from functools import cache
from itertools import product
from math import prod

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.experimental import implicit_replication
from torch.distributed.tensor.placement_types import _StridedShard

import dtensor_ext

MESHES = [(2,), (3,), (4,), (2, 2)]
SLOW = bool(os.environ.get("TILETUNE_TEST_SLOW"))
# Three ranks shard unevenly and 2x2 both evenly and in nests, so the other two add little.
_STRATEGY_MESHES = MESHES if SLOW else [(3,), (2, 2)]

# It advises flattening the mesh on every full_tensor().
logging.getLogger("torch.distributed.tensor._redistribute").setLevel(logging.ERROR)


def on_each_layer(meshes=MESHES, strategy_meshes=_STRATEGY_MESHES):
    """Gives a test its `shape` and `windows`: with both layers, and with the strategies alone."""
    cases = [pytest.param(shape, True, id=str(shape)) for shape in meshes]
    cases += [pytest.param(shape, False, id=f"{shape}-strategies") for shape in strategy_meshes]
    return pytest.mark.parametrize(("shape", "windows"), cases)


@cache
def mesh_of(shape):
    return init_device_mesh("cpu", shape, mesh_dim_names=("pp", "dp", "tp")[-len(shape) :])


def on_mesh(ranks, shape, function, *args, windows=True):
    return ranks(prod(shape)).run(_with_mesh, shape, function, args, windows)


def _with_mesh(shape, function, args, windows):
    """The ranks serve other tests too, so leave them with stock torch."""
    torch.manual_seed(0)
    dtensor_ext.install(windows=windows)
    try:
        return function(mesh_of(shape), *args)
    finally:
        dtensor_ext.uninstall()


def has_windows():
    return torch.ops.aten.view.default in DTensor._op_dispatcher._custom_op_handlers


def fsdp_tp(dim=0):
    return (_StridedShard(dim, split_factor=2), Shard(dim))


def all_placements(mesh, ndim):
    single = [Replicate(), Partial(), *map(Shard, range(ndim))]
    if mesh.ndim == 1:
        return [(placement,) for placement in (*single, Partial("max"))]
    return [*product(single, repeat=2), *map(fsdp_tp, range(ndim))]


def placements_for(case, mesh, ndim):
    """All on one mesh dim. On 2x2 there are dozens, so three cases in a row share them out."""
    options = all_placements(mesh, ndim)
    return options if mesh.ndim == 1 else options[case % 3 :: 3]


def _chunk(tensor, chunks, index, dim):
    pieces = tensor.chunk(chunks, dim)
    return pieces[index] if index < len(pieces) else tensor.narrow(dim, 0, 0)


def shard_of(full, mesh, placements):
    """This rank's part of `full`, by torch.chunk alone. Partial is left whole."""
    steps = list(zip(placements, mesh.shape, mesh.get_coordinate(), strict=True))
    first = placements[0]
    if (
        isinstance(first, _StridedShard)
        and placements[1:] == (Shard(first.dim),)
        and first.split_factor == mesh.size(1)
    ):
        steps = [steps[1], (Shard(first.dim), *steps[0][1:])]
    for placement, size, index in steps:
        if isinstance(placement, _StridedShard):
            pieces = full.chunk(placement.split_factor, placement.dim)
            full = torch.cat([_chunk(p, size, index, placement.dim) for p in pieces], placement.dim)
        elif isinstance(placement, Shard):
            full = _chunk(full, size, index, placement.dim)
    return full


def distribute(full, mesh, placements):
    """No communication. The terms of a Partial all differ, so that none passes for the value."""
    placements = tuple(placements)
    local = shard_of(full.detach(), mesh, placements).clone()
    for placement, size, index in zip(placements, mesh.shape, mesh.get_coordinate(), strict=True):
        if placement == Partial("max"):
            local = local - (torch.arange(local.numel()).view(local.shape) + index) % size
        elif placement.is_partial():
            share = local if index == 0 or placement.reduce_op == "avg" else local * 0
            local = share + (size - 1 if index == 0 else -1) * local.sign()
    stride = torch.empty_like(full, device="meta").stride()
    return DTensor.from_local(local, mesh, placements, shape=full.shape, stride=stride)


def assert_matches(actual, expected, exact=False):
    """Every rank checks its own shard, which together checks the whole."""
    assert isinstance(actual, DTensor)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    placements, tolerance = actual.placements, {"rtol": 0, "atol": 0} if exact else {}
    with torch.no_grad():
        local, shard = actual.to_local(), shard_of(expected, actual.device_mesh, placements)
        assert local.shape == shard.shape
        is_partial = any(placement.is_partial() for placement in placements)
        if not is_partial:
            _assert_close(local, shard, tolerance)
        # Stock DTensor must read the rarer strided shards as we do.
        strided = [p for p in placements if isinstance(p, _StridedShard)]
        if is_partial or (strided and placements != fsdp_tp(strided[0].dim)):
            _assert_close(actual.full_tensor(), expected, tolerance)


def _assert_close(actual, expected, tolerance):
    if not torch.equal(actual, expected):  # much the faster, and usually enough
        torch.testing.assert_close(actual, expected, equal_nan=True, **tolerance)


def as_list(result):
    return list(result) if isinstance(result, (list, tuple)) else [result]


def conform(function, fulls, mesh, placements, exact=False):
    """Check `function` forward and backward, with one placement per input. Returns its outputs."""
    plain = [full.detach().requires_grad_() for full in fulls]
    inputs = [
        distribute(f, mesh, p).requires_grad_() for f, p in zip(fulls, placements, strict=True)
    ]
    is_partial = any(placement.is_partial() for each in placements for placement in each)
    try:
        expected, outputs = as_list(function(*plain)), as_list(function(*inputs))
        for output, reference in zip(outputs, expected, strict=True):
            assert_matches(output, reference, exact and not is_partial)

        # A gradient may come in any placement. Mostly it comes in that of the output.
        seeds = [torch.randn_like(reference) for reference in expected]
        grads = []
        for seed, output in zip(seeds, outputs, strict=True):
            options = all_placements(mesh, seed.ndim)
            options = [p for p in options if Partial("max") not in p]
            same = [Replicate() if p.is_partial() else p for p in output.placements]
            pick = int(torch.randint(2 * len(options), ()))
            grads.append(distribute(seed, mesh, options[pick] if pick < len(options) else same))
        references = torch.autograd.grad(expected, plain, seeds)
        # Autograd makes plain zeros for a split's unused pieces. The stock dispatcher refuses those
        # before it asks any strategy.
        with nullcontext() if has_windows() else implicit_replication():
            grads = torch.autograd.grad(outputs, inputs, grads)
        for grad, reference in zip(grads, references, strict=True):
            assert_matches(grad, reference)
    except Exception as error:
        shapes = [tuple(full.shape) for full in fulls]
        error.add_note(f"{function} on {shapes} placed as {placements}")
        raise
    return outputs


def randn(*shape):
    """float64, so that summing the terms of a Partial stays far inside the default tolerance."""
    return torch.randn(shape, dtype=torch.float64)
