"""Each op on every placement, forward and backward, against plain torch on the full tensor.

Sizes of 12 shard evenly on every mesh, 5 and 7 unevenly, and 1 and 2 leave shards empty.
"""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.tensor import Partial, Replicate

import dtensor_ext
from tests.dtensor_ext.harness import (
    MESHES,
    all_placements,
    assert_matches,
    conform,
    distribute,
    has_windows,
    on_each_layer,
    on_mesh,
    placements_for,
    randn,
)

INTERPOLATIONS = [
    ((2, 5, 12), {"size": 7, "mode": "nearest"}),
    ((5, 1, 7), {"scale_factor": 2.3, "mode": "linear"}),
    ((1, 5, 5, 12), {"size": (12, 2), "mode": "nearest-exact"}),
    ((1, 5, 5, 5), {"size": (7, 12), "mode": "bilinear", "align_corners": True}),
    ((2, 2, 12, 7), {"scale_factor": (0.45, 1.7), "mode": "bicubic"}),
    ((2, 1, 12, 2), {"size": (5, 5), "mode": "bilinear", "antialias": True}),
    ((1, 2, 7, 12), {"size": (12, 5), "mode": "bicubic", "antialias": True}),
    ((1, 2, 19, 4), {"size": (8, 1), "mode": "bilinear", "antialias": True}),
    ((1, 2, 5, 2, 4), {"size": (7, 5, 1), "mode": "trilinear"}),
]


def assert_kept(output, placements):
    """A strategy may move a tensor. test_strategies.py says where it must not."""
    assert output.placements == placements or not has_windows()


def interpolate_cases(mesh):
    for case, (shape, options) in enumerate(INTERPOLATIONS):
        for placements in placements_for(case, mesh, len(shape)):
            function = partial(F.interpolate, **options)
            (output,) = conform(function, [randn(*shape)], mesh, [placements], exact=True)
            if Partial("max") not in placements:
                assert_kept(output, placements)


def keeps_placements(mesh, cases):
    for shape, function in cases:
        for placements in all_placements(mesh, len(shape)):
            for output in conform(function, [randn(*shape)], mesh, [placements], exact=True):
                assert_kept(output, placements)


def split_cases(mesh):
    keeps_placements(
        mesh,
        [
            ((12, 2), partial(torch.split, split_size_or_sections=5)),
            ((5, 12), partial(torch.chunk, chunks=3, dim=-1)),
            ((7, 5), partial(torch.split, split_size_or_sections=[1, 0, 6])),
            ((2, 1), partial(torch.chunk, chunks=4)),
            ((7,), partial(torch.split_with_sizes_copy, split_sizes=[3, 4])),
            ((5, 2), partial(torch.unsafe_split, split_size=3)),
            ((12, 5), lambda x: x[1:-2:3, 1:]),
            ((12, 2), lambda x: x.split([2, 7, 3])[1]),  # autograd fills in the others' zeros
        ],
    )


def pad_cases(mesh):
    keeps_placements(
        mesh,
        [
            ((12, 5), partial(F.pad, pad=(1, 2))),
            ((12, 5), partial(F.pad, pad=(0, 3, 4, 1), value=2.5)),
            ((7, 12), partial(F.pad, pad=(-5, 2, 3, -6), value=-1.0)),
            ((1, 2), partial(F.pad, pad=(-1, -1, 6, 5), value=3.0)),
            ((2,), partial(F.pad, pad=(-2, 5), value=7.0)),
            ((5, 2), partial(F.pad, pad=(0, 0))),
        ],
    )


def cat_cases(mesh):
    options = all_placements(mesh, 2)
    for shapes, dim in [([(5, 2), (1, 2), (12, 2)], 0), ([(7, 2), (7, 0), (7, 5)], -1)]:
        fulls = [randn(*shape) for shape in shapes]

        def function(*parts, dim=dim):
            return torch.cat(parts, dim)

        for placements in options:
            (output,) = conform(function, fulls, mesh, [placements] * 3, exact=True)
            assert_kept(output, placements)
            others = [options[i] for i in torch.randint(len(options), (2,))]
            conform(function, fulls, mesh, [placements, *others], exact=True)


def expand_cases(mesh):
    for shape, size in [
        ((4, 1, 8), (4, 5, 8)),
        ((5, 1, 2), (3, 2, -1, 12, -1)),
        ((1, 1), (1, 2, -1)),
        ((1, 7), (0, 7)),
        ((), (5, 2)),
    ]:
        for placements in all_placements(mesh, len(shape)):
            function = partial(torch.Tensor.expand, size=size)
            (output,) = conform(function, [randn(*shape)], mesh, [placements], exact=True)
            if has_windows():
                assert [type(p) for p in output.placements] == [type(p) for p in placements]


def view_cases(mesh):
    for shape, function in [
        ((2, 2, 6), lambda x: x.view(4, 6).view(6, 4)),
        ((4, 2, 4), lambda x: x.flatten(1).flatten()),
        ((4, 6), lambda x: x.reshape(6, 4)),
        ((5, 3, 3), lambda x: x.view(-1, 3)),
        ((12, 12), lambda x: x.view(3, 4, 1, 2, 6)),
        ((7, 5), lambda x: x.t().reshape(-1).unflatten(0, (7, 5))),
        ((1, 5), lambda x: x.view(5, 1, 1)),
        ((1, 1), lambda x: x.view(())),
        ((0, 5), lambda x: x.view(5, 0, 2)),
    ]:
        for placements in all_placements(mesh, len(shape)):
            conform(function, [randn(*shape)], mesh, [placements], exact=True)


def redistribute_cases(mesh):
    for shape in [(12, 4), (5, 1)]:
        options = all_placements(mesh, 2)
        for index, source in enumerate(options):
            for target in placements_for(index + shape[0], mesh, 2):
                full = randn(*shape)
                tensor = distribute(full, mesh, source).requires_grad_()
                output = dtensor_ext.redistribute(tensor, target)
                assert output.placements == target
                assert_matches(output, full)
                settled = [Replicate() if p.is_partial() else p for p in target]
                (grad,) = torch.autograd.grad(output, tensor, distribute(full, mesh, settled))
                assert_matches(grad, full)


class CopyIntoNew(torch.autograd.Function):
    """new_empty_strided has no gradient of its own. Autograd calls it to lay a gradient out."""

    @staticmethod
    def forward(ctx, x):
        return x.new_empty_strided(x.shape, (1, x.size(0))).copy_(x)

    @staticmethod
    def backward(ctx, grad):
        return grad.new_empty_strided(grad.shape, (grad.size(1), 1)).copy_(grad)


def new_empty_strided_cases(mesh):
    for case, shape in enumerate([(12, 12), (5, 7), (1, 2)]):
        for placements in placements_for(case, mesh, 2):
            full = randn(*shape)
            conform(CopyIntoNew.apply, [full], mesh, [placements], exact=True)

            other = distribute(full, mesh, placements).new_empty_strided((3, 5), (1, 3))
            assert other.stride() == (1, 3)
            assert_matches(other.fill_(2), torch.full((3, 5), 2, dtype=full.dtype))

            # A transposed gradient makes autograd call it to match the parameter's strides.
            weight = distribute(full, mesh, placements).requires_grad_()
            seed = randn(*shape[::-1])
            weight.t().backward(distribute(seed, mesh, [Replicate()] * mesh.ndim))
            assert weight.grad.is_contiguous()
            assert_matches(weight.grad, seed.t())


@on_each_layer()
@pytest.mark.parametrize(
    "cases",
    [
        interpolate_cases,
        split_cases,
        cat_cases,
        pad_cases,
        expand_cases,
        view_cases,
        new_empty_strided_cases,
    ],
)
def test_every_placement_matches_plain_torch(ranks, cases, shape, windows):
    on_mesh(ranks, shape, cases, windows=windows)


@pytest.mark.parametrize("shape", MESHES, ids=str)
def test_redistribute_between_any_placements_keeps_the_values(ranks, shape):
    on_mesh(ranks, shape, redistribute_cases)
