"""Collectives and bytes, counted as they are dispatched."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.tensor import Partial, Replicate, Shard
from torchtune.models.clip import TiledTokenPositionalEmbedding

import dtensor_ext
from benchmarks import resize_tables
from benchmarks.convert_memory import shortened_11b
from benchmarks.traffic import Traffic
from tests.dtensor_ext.harness import assert_matches, distribute, fsdp_tp, on_mesh, randn


def traffic(function, *args):
    with Traffic() as counted:
        function(*args)
    return counted.collectives, counted.received


def bilinear(x):
    return F.interpolate(x, (40, 40), mode="bilinear", align_corners=True)


def with_backward(function):
    def run(x):
        output = function(x.requires_grad_())
        output.backward(output.detach())

    return run


def free_calls(mesh):
    image = randn(3, 10, 32, 32)
    cases = [
        (Replicate(), lambda x: dtensor_ext.redistribute(x, [Shard(0)] * mesh.ndim)),
        (Shard(0), with_backward(bilinear)),
        (Shard(1), with_backward(bilinear)),
        (Partial(), bilinear),
        (Partial(), lambda x: torch.cat(x.split(8, dim=2), dim=1)),
        (Partial(), lambda x: F.pad(x, (1, -2), value=3.0).view(-1).expand(2, -1)),
        (Shard(1), with_backward(lambda x: F.pad(x.chunk(3, dim=2)[1], (1, 1)).flatten(2))),
        (Shard(1), lambda x: x.expand(2, -1, -1, -1, -1)),
        (Shard(2), with_backward(lambda x: x.view(30, 4, -1))),
        (Shard(2), lambda x: torch._foreach_div_([x, x], [x, x])),
    ]
    for index, (placement, function) in enumerate(cases):
        assert traffic(function, distribute(image, mesh, [placement] * mesh.ndim)) == (0, 0), index
    table = distribute(randn(197, 10), mesh, [Shard(1)] * mesh.ndim)
    assert traffic(dtensor_ext.resize_position_table, table, (24, 24)) == (0, 0)


@pytest.mark.parametrize("shape", [(4,), (2, 2)], ids=str)
def test_ops_that_need_no_traffic_have_none(ranks, shape):
    on_mesh(ranks, shape, free_calls)


def on_the_sharded_dim(mesh):
    image = distribute(randn(1, 4, 32, 32), mesh, [Shard(2)] if mesh.ndim == 1 else fsdp_tp(2))
    functions = [lambda x: x.split([8, 24], dim=2), lambda x: F.pad(x, (0, 0, 3, 1)), bilinear]
    return [traffic(function, image) for function in functions], traffic(image.full_tensor)[1]


@pytest.mark.parametrize("shape", [(2,), (3,), (4,), (2, 2)], ids=str)
def test_split_pad_and_interpolate_receive_a_fraction_of_a_gather(ranks, shape):
    per_rank = on_mesh(ranks, shape, on_the_sharded_dim)
    calls = [call for counted, _ in per_rank for call in counted]
    assert all(collectives <= len(shape) for collectives, _ in calls)
    ratio = sum(size for _, size in calls) / sum(3 * gather for _, gather in per_rank)
    print(f"{ratio:.3f} of the bytes of a gather")
    assert 0 < ratio <= 0.35


def exact_bytes(mesh):
    row = 8 * 8
    matrix = distribute(randn(8, 8), mesh, [Shard(0)])
    image = distribute(randn(1, 1, 32, 8), mesh, [Shard(2)])
    return [
        traffic(function, tensor)[1] / row
        for function, tensor in [
            (lambda x: dtensor_ext.redistribute(x, [Shard(1)]), matrix),
            (lambda x: F.pad(x, (0, 0, 1, -1)), matrix),
            (lambda x: F.interpolate(x, (64, 8), mode="bilinear"), image),
            (lambda x: x.view(-1, 2), distribute(randn(5, 8), mesh, [Shard(0)])),
        ]
    ]


def test_a_rank_receives_only_what_it_lacks(ranks):
    transposed, shifted, upsampled, viewed = zip(*on_mesh(ranks, (4,), exact_bytes), strict=True)
    assert transposed == (1.5,) * 4  # 6 rows of its own 2 columns
    assert shifted == (0, 1, 1, 1)
    assert upsampled == (1, 2, 2, 1)  # one row from each neighbour
    assert viewed == (0, 0.75, 1.25, 1.25)  # shards of 16, 16, 8 and 0 become four of 10


def resize_bands_of_tiles(mesh):
    """Plain torch calls on torchtune's tiled table, whose Shard(0) is a band of the canvas."""

    def resize(table):
        cells = table[:, :, 1:].unflatten(2, (8, 8)).transpose(1, 2).reshape(1, 32, 32, -1)
        cells = bilinear(cells.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        cells = cells.reshape(4, 10, 4, 10, -1).transpose(1, 2).flatten(2, 3)
        return torch.cat([table[:, :, :1], cells], dim=2)

    full = torch.randn(4, 4, 65, 48)
    table = distribute(full, mesh, [Shard(0)])
    with Traffic() as ours:
        actual = dtensor_ext.redistribute(resize(table), [Shard(0)])
    module = TiledTokenPositionalEmbedding(4, 48, tile_size=10, patch_size=1)
    state = {"global_token_positional_embedding": table}
    with Traffic() as theirs:
        module._load_state_dict_hook(state, "")
    assert_matches(actual, state["global_token_positional_embedding"].full_tensor(), exact=True)
    return ours.received, theirs.received


def test_token_tables_equal_torchtunes_for_a_fraction_of_its_bytes(ranks):
    ours, theirs = map(sum, zip(*on_mesh(ranks, (4,), resize_bands_of_tiles), strict=True))
    assert 0 < ours <= 0.35 * theirs


def load_three_ways(mesh, folder):
    dtensor_ext.uninstall()
    return list(resize_tables.Loads(folder, 140, mesh).bytes_received().values())


def test_the_benchmarks_loads_give_torchtunes_bits_for_fewer_bytes(ranks, tmp_path):
    spec = shortened_11b(layers=5).resized(112)
    spec = replace(spec, vision=replace(spec.vision, hidden_size=64, intermediate_size=256))
    resize_tables.write_tables(tmp_path / "tables", spec)
    per_rank = on_mesh(ranks, (4,), load_three_ways, tmp_path / "tables")
    (tmp_path / "tables" / "model.pt").unlink()  # gigabytes of holes
    torchtune, hook, product = map(sum, zip(*per_rank, strict=True))
    assert 0 < product < hook < torchtune
