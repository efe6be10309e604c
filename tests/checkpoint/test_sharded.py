"""Load and export on real ranks, into the parameters that FSDP and TP make."""

import os
from contextlib import contextmanager
from dataclasses import replace
from math import prod
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DeviceMesh, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode

from checkpoint.errors import CheckpointError
from checkpoint.export import save_checkpoint
from checkpoint.load import load_weights
from checkpoint.open import open_source
from checkpoint.resize import Channels
from tests.checkpoint.weights import assert_same_bits, converted, loaded
from tests.support.ranks import shared_mesh
from tiletune.distributed.shards import local_tensor
from tiletune.models.mllama.keys import TILED_TABLE
from tiletune.models.mllama.native.common import RELEASED_VISION
from tiletune.models.mllama.tile_tables import resize_table
from tiletune.models.registry import tensor_shapes

MESHES = {"fsdp3": (1, 3, 1), "tp2": (1, 1, 2), "fsdp2xtp2": (1, 2, 2), "hsdp2x2": (2, 2, 1)}
BY_ROWS = ("q_proj.weight", "k_proj.weight", "v_proj.weight", "w1.weight", "output.weight")
BY_COLUMNS = ("output_proj.weight", "w2.weight")


def sharded_parameters(spec, degrees):
    """TP cuts the matrices. FSDP cuts everything, on a mesh that leaves TP's dim out."""
    mesh = shared_mesh("cpu", degrees, mesh_dim_names=("replicate", "shard", "tp"))
    shapes, parameters = tensor_shapes(spec), nn.ParameterList()
    for name, shape in shapes.items():
        tensor = torch.full(shape, torch.nan)
        if mesh["tp"].size() > 1 and name.endswith(BY_ROWS + BY_COLUMNS):
            dim = int(name.endswith(BY_COLUMNS))
            tensor = distribute_tensor(tensor, mesh["tp"], [Shard(dim)], src_data_rank=None)
        parameters.append(nn.Parameter(tensor))
    module = nn.Module()
    module.held = parameters
    fully_shard(module, mesh=mesh["replicate", "shard"] if degrees[0] > 1 else mesh["shard"])
    return dict(zip(shapes, module.parameters(), strict=True))


@contextmanager
def counted(call):
    moved, original = [], getattr(os, call)
    with patch.object(os, call, lambda *args: moved.append(original(*args)) or moved[-1]):
        yield moved


def load_and_export(folder, degrees, geometry, destination, format):
    source = open_source(str(folder))
    spec = source.description.spec.resized(*geometry)
    parameters, counts = sharded_parameters(spec, degrees), []
    with counted("preadv") as read:
        load_weights(source, spec, parameters, counts.append)
    assert counts == list(range(1, len(parameters) + 1))
    description = replace(source.description, spec=spec)
    with counted("pwritev") as written:
        save_checkpoint(parameters, description, source.dtypes, destination, format, meta_shards=2)
    held = sum(local_tensor(parameter).nbytes for parameter in parameters.values())
    whole = {name: parameter.detach().full_tensor() for name, parameter in parameters.items()}
    return whole if dist.get_rank() == 0 else None, held, sum(read), sum(written)


def assert_same_files(actual, expected):
    assert {path.name for path in actual.iterdir()} == {path.name for path in expected.iterdir()}
    for path in expected.iterdir():
        assert (actual / path.name).read_bytes() == path.read_bytes(), path.name


@pytest.mark.parametrize(
    ("mesh", "grid", "geometry", "format"),
    [
        ("fsdp3", True, (70, 6), "hf"),
        ("fsdp3", False, (14, 2), "hf"),
        ("tp2", True, (42, 2), "torchtune"),
        ("fsdp2xtp2", False, (56, 5), "hf"),
        ("fsdp2xtp2", True, (280, 4), "meta"),
        ("hsdp2x2", True, (42, 4), "hf"),
    ],
)
def test_every_mesh_gives_the_bits_of_one_process(
    tiny, ranks, tmp_path, mesh, grid, geometry, format
):
    source, export = tiny(grid=grid), tmp_path / "export"
    degrees = MESHES[mesh]
    results = ranks(prod(degrees)).run(load_and_export, source, degrees, geometry, export, format)
    assert_same_bits(results[0][0], loaded(source, *geometry))
    options = {"tile_size": geometry[0], "max_tiles": geometry[1], "meta_shards": 2}
    assert_same_files(export, converted(source, tmp_path / "alone", format, **options))


@pytest.mark.parametrize(
    ("mesh", "format"), [("fsdp3", "meta"), ("fsdp2xtp2", "meta"), ("hsdp2x2", "hf")]
)
def test_a_rank_reads_only_its_shard_and_each_byte_is_written_once(
    tiny, ranks, tmp_path, mesh, format
):
    source = converted(tiny(grid=format != "hf"), tmp_path / "source", format, meta_shards=2)
    degrees, export = MESHES[mesh], tmp_path / "export"
    results = ranks(prod(degrees)).run(load_and_export, source, degrees, (), export, "hf")
    wholes, held, read, written = zip(*results, strict=True)
    assert_same_bits(wholes[0], loaded(source))
    assert read == held
    content = (export / "model.safetensors").read_bytes()
    values = len(content) - 8 - int.from_bytes(content[:8], "little")
    # A grid's export leaves the 13 padding slots of each table as holes.
    holes = 13 * (5 + 1 + 1) * 16 * 4 if format == "meta" else 0
    assert sum(written) == values - holes
    assert all(0 < share < values / 2 for share in written)  # nothing was gathered


def test_ranks_with_no_channel_of_a_table_take_part(shallow, ranks, tmp_path):
    source = shallow(vision={"hidden_size": 2, "attention_heads": 2})
    results = ranks(3).run(load_and_export, source, (1, 3, 1), (42, 2), tmp_path / "out", "dcp")
    assert_same_bits(results[0][0], loaded(source, 42, 2))
    assert_same_bits(loaded(tmp_path / "out"), results[0][0])


def resize_released_table(width, vision, tile_size):
    mesh = shared_mesh("cpu", (dist.get_world_size(),)) if dist.is_initialized() else None
    channels = Channels(width, mesh)
    table = torch.randn(4, 4, 1025, width, generator=torch.Generator().manual_seed(0))
    new = replace(vision, tile_size=tile_size)
    with CommDebugMode() as traffic:
        resized = resize_table(
            TILED_TABLE, table[..., channels.span], vision, new, "bilinear", channels
        )
    assert traffic.get_total_counts() == 0
    return resized


@pytest.mark.parametrize(("width", "full"), [(70, True), (7, False)])
def test_a_table_of_the_released_size_resizes_with_no_traffic_to_the_same_bits(ranks, width, full):
    # torch picks its kernel by the canvas size and the number of channels.
    vision = replace(RELEASED_VISION, tile_size=448, all_cells_known=full)
    parts = ranks(3).run(resize_released_table, width, vision, 560)
    assert torch.equal(torch.cat(parts, dim=-1), resize_released_table(width, vision, 560))


def interpolate_for_a_gpu_mesh(canvas):
    cpu = shared_mesh("cpu", (2, 2))
    gpu = DeviceMesh.from_group(cpu.get_all_groups(), "cuda", cpu.mesh, mesh_dim_names=("a", "b"))
    channels = Channels(canvas.shape[-1], gpu)
    return channels.interpolate(canvas[..., channels.span], (5, 7))


def test_tables_of_a_gpu_mesh_are_interpolated_on_the_cpu(ranks):
    canvas = torch.randn(3, 4, 10)
    parts = ranks(4).run(interpolate_for_a_gpu_mesh, canvas)
    assert torch.equal(torch.cat(parts, dim=-1), Channels(10, None).interpolate(canvas, (5, 7)))


@pytest.mark.parametrize("format", ["hf", "meta", "torchtune"])
def test_ranks_that_share_a_conversion_write_the_same_files(shallow, ranks, tmp_path, format):
    options = {"tile_size": 42, "average_rows": True, "dtype": torch.bfloat16}
    ranks(3).run(converted, shallow(grid=False), tmp_path / "shared", format, **options)
    alone = converted(shallow(grid=False), tmp_path / "alone", format, **options)
    assert_same_files(tmp_path / "shared", alone)


def convert_while_one_rank_fails(source, destination, format, call, failing_call):
    original, calls = getattr(os, call), iter(range(10**6))

    def failing(*args):
        if dist.get_rank() == 1 and next(calls) == failing_call:
            raise OSError(28, "No space left on device")
        return original(*args)

    with patch.object(os, call, failing), pytest.raises(CheckpointError) as caught:
        converted(source, destination, format, tile_size=42, overwrite=True)
    return str(caught.value)


@pytest.mark.parametrize(
    ("format", "call", "failing_call"),
    [("hf", "pwritev", 3), ("meta", "fsync", 0), ("hf", "preadv", 0), ("dcp", "preadv", 70)],
)
def test_one_ranks_failure_ends_all_and_keeps_the_old_export(
    tiny, ranks, tmp_path, format, call, failing_call
):
    old = converted(tiny(grid=False), tmp_path / "out", "hf")
    messages = ranks(2).run(convert_while_one_rank_fails, tiny(), old, format, call, failing_call)
    assert messages[0] == messages[1]
    assert "No space left on device" in messages[0]
    assert list(tmp_path.iterdir()) == [old]
    assert_same_bits(loaded(old), loaded(tiny(grid=False)))
