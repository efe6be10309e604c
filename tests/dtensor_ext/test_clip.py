import math

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

import dtensor_ext
from benchmarks.traffic import Traffic
from tests.dtensor_ext.harness import (
    MESHES,
    all_placements,
    assert_matches,
    distribute,
    fsdp_tp,
    mesh_of,
    on_mesh,
    randn,
)


def with_grad(grad):
    parameter = nn.Parameter(torch.empty_like(grad))
    parameter.grad = grad.clone()
    return parameter


def every_kind_of_gradient(mesh):
    meshes = [mesh] if mesh.ndim == 1 else [mesh, mesh["dp"], mesh["tp"], mesh_of((4,))]
    fulls, grads = [], []
    for each in meshes:
        for shape in [(1,), (5, 12)]:
            for placements in all_placements(each, len(shape)):
                fulls.append(randn(*shape))
                grads.append(distribute(fulls[-1], each, placements))
    plain = randn(3)
    return [*fulls, plain], [*grads, plain]


def clip_like_torch(mesh):
    dtensor_ext.uninstall()
    fulls, grads = every_kind_of_gradient(mesh)
    for max_norm, norm_type in [(0.5, 2), (0.5, 1), (0.5, 3.5), (0.5, math.inf), (1e9, 2)]:
        expected, actual = list(map(with_grad, fulls)), list(map(with_grad, grads))
        norm = dtensor_ext.clip_grad_norm_(iter(actual), max_norm, norm_type)
        assert type(norm) is torch.Tensor
        torch.testing.assert_close(norm, nn.utils.clip_grad_norm_(expected, max_norm, norm_type))
        torch.testing.assert_close(actual[-1].grad, expected[-1].grad)
        if norm_type == 2:
            for parameter, reference in zip(actual[:-1], expected[:-1], strict=True):
                assert_matches(parameter.grad, reference.grad)


@pytest.mark.parametrize("shape", MESHES, ids=str)
def test_any_mix_of_meshes_and_placements_clips_like_torch(ranks, shape):
    on_mesh(ranks, shape, clip_like_torch)


def count_reductions(mesh):
    layouts = [
        (mesh, fsdp_tp()),
        (mesh, (Shard(0), Shard(1))),
        (mesh, (Replicate(), Shard(0))),
        (mesh["dp"], (Shard(0),)),
        (mesh["tp"], (Replicate(),)),
    ]
    parameters = [with_grad(distribute(randn(5, 2), *layout)) for layout in layouts * 20]
    counts = []
    for norm_type in (2, math.inf):
        with Traffic() as traffic:
            dtensor_ext.clip_grad_norm_(parameters, 1.0, norm_type)
        counts.append(traffic.collectives)
    return counts


def test_a_mesh_that_shards_takes_one_reduction(ranks):
    assert on_mesh(ranks, (2, 2), count_reductions) == [[2, 2]] * 4


def norms_with_one_nan(mesh):
    norms = []
    for position in range(4):
        full = torch.ones(4).index_fill(0, torch.tensor(position), math.nan)
        for norm_type in (2, math.inf):
            parameter = with_grad(distribute(full, mesh, [Shard(0)]))
            norms.append(dtensor_ext.clip_grad_norm_(parameter, 1.0, norm_type).item())
    return norms


def test_a_nan_on_one_rank_reaches_all(ranks):
    assert torch.tensor(on_mesh(ranks, (4,), norms_with_one_nan)).isnan().all()


def clip_on_part_of_the_world(mesh):
    pair = DeviceMesh("cpu", [1, 2])
    grad = DTensor.from_local(torch.full((2,), 2.0), pair, [Shard(0)], shape=(4,), stride=(1,))
    return dtensor_ext.clip_grad_norm_(with_grad(grad), 1.0).item()


def test_ranks_outside_a_mesh_leave_its_gradients_out(ranks):
    assert on_mesh(ranks, (3,), clip_on_part_of_the_world) == [0, 4, 4]


def clip_a_product(mesh):
    grad = DTensor.from_local(torch.ones(2), mesh, [Partial("product")])
    parameter = nn.Parameter(distribute(torch.ones(2), mesh, [Replicate()]))
    parameter.grad = grad
    with pytest.raises(ValueError, match="term by term"):
        dtensor_ext.clip_grad_norm_(parameter, 1.0)


def test_a_pending_product_is_refused(ranks):
    on_mesh(ranks, (2,), clip_a_product)


def test_half_precision_is_summed_in_float32_without_a_process_group():
    grads = [torch.full((300,), 6e4, dtype=torch.float16), torch.randn(7).bfloat16()]
    norm = dtensor_ext.clip_grad_norm_([*map(with_grad, grads), nn.Parameter(torch.ones(1))], 1e9)
    torch.testing.assert_close(norm, torch.cat([grad.double() for grad in grads]).norm().float())


def test_no_gradients_have_norm_zero():
    assert dtensor_ext.clip_grad_norm_([nn.Parameter(torch.ones(1))], 1.0) == 0


@pytest.mark.parametrize("norm_type", [0, -math.inf, math.nan])
def test_a_norm_type_that_is_no_norm_is_refused(norm_type):
    with pytest.raises(ValueError, match="positive or inf"):
        dtensor_ext.clip_grad_norm_([], 1.0, norm_type)
