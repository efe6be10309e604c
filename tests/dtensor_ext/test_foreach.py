import pytest
import torch
from torch.distributed.tensor import Partial, Replicate, Shard

from tests.dtensor_ext.harness import (
    all_placements,
    assert_matches,
    conform,
    distribute,
    has_windows,
    mesh_of,
    on_each_layer,
    on_mesh,
    randn,
)

OPS = [torch._foreach_mul, torch._foreach_mul_, torch._foreach_div, torch._foreach_div_]
SHAPE_PAIRS = [((2, 3), (2, 3)), ((12, 5), (12, 5)), ((5, 7), (1, 7)), ((5, 1), ())]


def pick(options):
    return options[int(torch.randint(len(options), ()))]


def one_list_of_everything(mesh):
    """(full tensor, mesh, placements) for the left operands, and for the right ones."""
    lefts, rights = [], []
    for each in [mesh] if mesh.ndim == 1 else [mesh, mesh["dp"], mesh_of((4,))]:
        for placements in all_placements(each, 2):
            for shape, other in SHAPE_PAIRS if mesh.ndim == 1 else [pick(SHAPE_PAIRS)]:
                lefts.append((randn(*shape), each, placements))
                rights.append((randn(*other), each, pick(all_placements(each, len(other)))))
    return lefts, rights


def every_overload(mesh):
    everything = one_list_of_everything(mesh)
    for op in OPS:
        lefts, rights = everything
        if op.__name__.endswith("_") and not has_windows():
            # A strategy cannot reduce in place, so it refuses.
            kept = [i for i, left in enumerate(lefts) if Partial("max") not in left[2]]
            lefts, rights = ([operands[i] for i in kept] for operands in (lefts, rights))
        overloads_of(op, mesh, lefts, rights)


def overloads_of(op, mesh, lefts, rights):
    scalar = torch.tensor(-1.5, dtype=torch.float64)
    scalars = randn(len(lefts)).tolist()
    others = [
        (-2.5, -2.5),
        (scalars, scalars),
        (scalar, scalar),
        (distribute(scalar, mesh, [Partial()] * mesh.ndim), scalar),
        ([distribute(*right) for right in rights], [full for full, *_ in rights]),
    ]
    for other, plain_other in others:
        tensors, fulls = [distribute(*left) for left in lefts], [f.clone() for f, *_ in lefts]
        results, expected = op(tensors, other), op(fulls, plain_other)
        if op.__name__.endswith("_"):
            results, expected = tensors, fulls
            assert [t.placements for t in tensors] == [placements for *_, placements in lefts]
        for result, reference in zip(results, expected, strict=True):
            assert_matches(result, reference)


def gradients(mesh):
    fulls = [randn(5, 2), randn(5, 2)]
    for op in (torch._foreach_mul, torch._foreach_div):
        for placements in [Shard(0), Shard(1), Partial()]:
            left, right = (placements,) * mesh.ndim, (Replicate(),) * mesh.ndim
            for function in [
                lambda a, b, op=op: op([a, b], 3.0),
                lambda a, b, op=op: op([a, b], [3.0, -0.5]),
                lambda a, b, op=op: op([a, b], torch.tensor(3.0)),
                lambda a, b, op=op: op([a, b], [b, a]),
            ]:
                conform(function, fulls, mesh, [left, right])


@on_each_layer()
@pytest.mark.parametrize("case", [every_overload, gradients])
def test_lists_that_mix_meshes_and_placements_match_plain_torch(ranks, case, shape, windows):
    on_mesh(ranks, shape, case, windows=windows)


def mismatches(mesh):
    row, matrix = (distribute(randn(*shape), mesh, [Shard(0)] * 2) for shape in [(1, 4), (3, 4)])
    with pytest.raises(RuntimeError, match="same number of tensors"):
        torch._foreach_mul_([row], [row, row])
    with pytest.raises(RuntimeError, match="cannot write"):
        torch._foreach_mul_([row], [matrix])
    with pytest.raises(RuntimeError, match=r"mixed torch\.Tensor and DTensor"):
        torch._foreach_mul([row], [randn(1, 4)])
    with pytest.raises(ValueError, match="cannot combine"):
        torch._foreach_mul([row], [distribute(randn(1, 4), mesh["dp"], [Shard(0)])])
    assert_matches(torch._foreach_mul([row], [matrix])[0], row.full_tensor() * matrix.full_tensor())


def test_operands_that_do_not_fit_are_refused_on_every_rank(ranks):
    on_mesh(ranks, (2, 2), mismatches)
