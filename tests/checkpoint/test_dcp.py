import json
import os
import pickle
import resource
import tarfile
import weakref
from collections.abc import Mapping
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import xxhash
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from checkpoint.errors import CheckpointError
from checkpoint.formats.dcp.folder import describe_dcp, is_dcp, open_dcp, verify_dcp, write_dcp
from checkpoint.formats.dcp.manifest import read_manifest
from checkpoint.formats.dcp.reader import DcpReader
from checkpoint.resume.store import CheckpointStore, Restored
from tests.checkpoint.dcp_samples import (
    ASSET_FILES,
    BF16,
    DAMAGE,
    DESCRIPTION,
    FP32,
    SHAPES,
    SPEC,
    assert_same,
    flip_bit,
    known_weights,
    sharded,
)
from tiletune.distributed.shards import full_slices

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

# A checkpoint as the first release wrote it, on three ranks. Never regenerate it.
VERSION_1_ARCHIVE = Path(__file__).with_name("dcp_version_1.tar.xz")

VERSION_1_SPEC = json.loads("""{
    "text": {"vocab_size": 11, "width": 8, "mlp_width": 6, "heads": 4, "kv_heads": 2, "layers": 2,
        "cross_layers": [1], "norm_eps": 1e-5, "rope_theta": 500000.0, "max_positions": 64,
        "rope_scaling": {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
            "original_positions": 8192}},
    "vision": {"width": 4, "mlp_width": 6, "heads": 2, "layers": 1, "global_layers": 1, "taps": [0],
        "norm_eps": 1e-5, "patch_size": 2, "tile_size": 4, "max_tiles": 2, "table_layout": "grid",
        "all_cells_known": false},
    "image_token_id": 11, "numerics": "transformers"
}""")


def write_manifest_as_documented(folder, **changes):
    """Follows docs/resuming.md, and uses none of our code."""
    files = {
        path.relative_to(folder).as_posix(): {
            "size": path.stat().st_size,
            "xxh3_128": xxhash.xxh3_128_hexdigest(path.read_bytes()),
        }
        for path in folder.rglob("*")
        if path.is_file() and path.name != "manifest.json"
    }
    dtypes = dict.fromkeys(SHAPES, "float32")
    fields = {"format_version": 1, "spec": VERSION_1_SPEC, "dtypes": dtypes, "files": files}
    rest = json.dumps({**fields, "progress": None, **changes})[1:]
    first_line = f'{{"checksum": "{xxhash.xxh3_128_hexdigest(rest.encode())}",\n'
    (folder / "manifest.json").write_text(first_line + rest)


def read_all(source):
    return {name: source.read(name, full_slices(shape)) for name, shape in SHAPES.items()}


def error_of(function, *args):
    with pytest.raises(CheckpointError) as raised:
        function(*args)
    return str(raised.value)


@pytest.fixture
def written(tmp_path):
    write_dcp(tmp_path, known_weights(), DESCRIPTION, FP32)
    return tmp_path


def write_sharded(folder):
    write_dcp(folder, sharded(known_weights()), DESCRIPTION, BF16)


def load_with_stock_dcp(folder):
    empty = {name: torch.zeros(shape, dtype=torch.bfloat16) for name, shape in SHAPES.items()}
    tensors = sharded(empty)
    dcp.load(tensors, checkpoint_id=folder)
    return {name: tensor.full_tensor() for name, tensor in tensors.items()}


def test_stock_dcp_loads_what_we_write_on_another_mesh(ranks, tmp_path):
    ranks(3).run(write_sharded, tmp_path)
    expected = {name: tensor.bfloat16() for name, tensor in known_weights().items()}
    assert_same(ranks(2).run(load_with_stock_dcp, tmp_path)[0], expected)
    dcp_to_torch_save(tmp_path, tmp_path / "whole.pt")
    assert_same(torch.load(tmp_path / "whole.pt"), expected)


def save_with_stock_dcp(folder):
    tensors = sharded(known_weights())
    tensors["projector.weight"] = known_weights()["projector.weight"].T.contiguous().T
    dcp.save(tensors, checkpoint_id=folder)


def test_we_read_any_box_of_what_stock_dcp_saves(ranks, tmp_path):
    ranks(3).run(save_with_stock_dcp, tmp_path)
    write_manifest_as_documented(tmp_path)
    source = open_dcp(tmp_path)
    assert source.description.spec == SPEC
    assert_same(read_all(source), known_weights())
    generator = torch.Generator().manual_seed(0)
    for name, tensor in [*known_weights().items()] * 5:
        ends = (torch.randint(size + 1, (2,), generator=generator) for size in tensor.shape)
        box = tuple(slice(*sorted(pair.tolist())) for pair in ends)
        assert torch.equal(source.read(name, box), tensor[box])


def test_our_manifest_is_the_documented_one(written):
    ours = json.loads((written / "manifest.json").read_text())
    write_manifest_as_documented(written)
    documented = json.loads((written / "manifest.json").read_text())
    assert ours | {"checksum": None} == documented | {"checksum": None}
    assert set(ours["files"]) == {".metadata", "__0_0.distcp", "assets/tokenizer.json"}
    assert is_dcp(written)
    assert describe_dcp(written).assets.files == ASSET_FILES


def test_a_checkpoint_of_the_first_release_still_opens_and_resumes(tmp_path):
    with tarfile.open(VERSION_1_ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")
    source = open_dcp(tmp_path / "step-7")
    assert (source.description.spec, source.dtypes) == (SPEC, BF16)
    assert_same(read_all(source), known_weights())
    weights = {name: torch.zeros(shape) for name, shape in SHAPES.items()}
    state = {"count": torch.zeros(())}
    store = CheckpointStore(tmp_path, 2, DESCRIPTION, BF16, pytest.fail)
    assert store.restore(weights, state) == Restored(7, {"seed": 3})
    assert_same(weights | state, known_weights() | {"count": torch.tensor(7.0)})


class OneAtATime(Mapping):
    def __init__(self):
        self.weights = known_weights()
        self.previous = lambda: None

    def __getitem__(self, name):
        assert self.previous() is None, "the previous tensor is still held"
        tensor = self.weights.pop(name)
        self.previous = weakref.ref(tensor.untyped_storage())
        return tensor

    def __iter__(self):
        return iter(SHAPES)

    def __len__(self):
        return len(SHAPES)


def write_lazily(folder):
    done = []
    write_dcp(folder, OneAtATime(), DESCRIPTION, FP32, done.append)
    return done


def test_tensors_stream_and_replicas_are_written_once(ranks, tmp_path):
    assert ranks(2).run(write_lazily, tmp_path) == [list(range(1, len(SHAPES) + 1))] * 2
    places = dcp.FileSystemReader(tmp_path).read_metadata().storage_data.values()
    assert len(places) == len(SHAPES)
    sizes = [path.stat().st_size for path in tmp_path.glob("*.distcp")]
    assert sum(sizes) == sum(place.length for place in places)
    assert min(sizes) > sum(sizes) / 4
    assert_same(read_all(open_dcp(tmp_path)), known_weights())


def test_a_band_of_rows_costs_only_its_own_bytes(tmp_path):
    table = torch.randn(1024, 1024)
    dcp.save({"table": table}, checkpoint_id=tmp_path)
    write_manifest_as_documented(tmp_path)
    reader = DcpReader(tmp_path, read_manifest(tmp_path))
    before = psutil.Process().io_counters().read_chars
    band = reader.read("table", (slice(512, 576), slice(0, 1024)))
    assert psutil.Process().io_counters().read_chars - before < 1.1 * band.nbytes
    assert torch.equal(band, table[512:576])


@pytest.mark.parametrize("word", DAMAGE)
@pytest.mark.parametrize(
    "name", ["__0_0.distcp", ".metadata", "manifest.json", "assets/tokenizer.json"]
)
def test_damage_is_named(written, name, word):
    DAMAGE[word](written / name)
    assert is_dcp(written)
    for function in (verify_dcp, open_dcp):
        path, _, fault = error_of(function, written).partition(" ")
        assert path == str(written / name)
        assert word in fault


def test_every_rank_hears_of_damage_that_one_finds(ranks, written):
    flip_bit(written / "__0_0.distcp")
    assert ranks(2).run(error_of, open_dcp, written) == [error_of(open_dcp, written)] * 2


def test_every_flipped_bit_of_the_manifest_is_noticed(written):
    path = written / "manifest.json"
    whole = path.read_bytes()
    with path.open("r+b", buffering=0) as file:
        for position in [*range(80), *range(80, len(whole), 41), len(whole) - 1]:
            for bit in range(8):
                os.pwrite(file.fileno(), bytes([whole[position] ^ 1 << bit]), position)
                assert "corrupt" in error_of(describe_dcp, written)
            os.pwrite(file.fileno(), whole[position : position + 1], position)


def test_a_newer_format_version_asks_for_an_upgrade(written):
    write_manifest_as_documented(written, format_version=2, spec="redesigned")
    with pytest.raises(CheckpointError, match=r"format version 2.*Upgrade tiletune"):
        describe_dcp(written)


def test_a_manifest_cannot_point_outside_its_folder(written):
    write_manifest_as_documented(written, files={"../other": {"size": 0, "xxh3_128": ""}})
    assert "../other lies outside" in error_of(verify_dcp, written)


class Call:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def test_the_index_cannot_run_code(written):
    marker = written / "ran"
    for call in (Call(os.mkdir, str(marker)), Call(torch.save, 0, str(marker))):
        (written / ".metadata").write_bytes(pickle.dumps(call))
        write_manifest_as_documented(written)
        assert ".metadata is not the index" in error_of(open_dcp, written)
        assert not marker.exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"projector.bias": None}, "lacks projector.bias"),
        ({"extra": torch.ones(1)}, "unexpected tensor extra"),
        ({"projector.bias": torch.ones(3)}, "shape (3,) instead of (8,)"),
    ],
)
def test_missing_unknown_and_misshapen_tensors_are_refused(tmp_path, change, message):
    tensors = {name: t for name, t in (known_weights() | change).items() if t is not None}
    assert message in error_of(write_dcp, tmp_path, tensors, DESCRIPTION, FP32)
    dcp.save(tensors, checkpoint_id=tmp_path / "stock")
    write_manifest_as_documented(tmp_path / "stock")
    assert message in error_of(open_dcp, tmp_path / "stock")


def write_with_little_room_on_rank_one(folder):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    if dist.get_rank() == 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        return error_of(write_sharded, folder)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_write_error_on_one_rank_reaches_all_with_its_cause(ranks, tmp_path):
    first, second = ranks(2).run(write_with_little_room_on_rank_one, tmp_path)
    assert first == second
    assert f"{tmp_path / '__1_0.distcp'}: File too large" in first
