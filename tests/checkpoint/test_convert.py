import os
import shutil
import signal
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch

from checkpoint.export import save_checkpoint
from checkpoint.open import open_source
from tests.checkpoint.weights import assert_same_bits, converted, loaded, safetensors_in
from tests.support.ranks import process_context
from tiletune.cli import main
from tiletune.distributed.shards import full_slices
from tiletune.models.registry import tensor_shapes

SCRIPT = Path(__file__).parents[2] / "scripts" / "convert_checkpoint.py"


def convert_command(*arguments):
    main(["convert", *map(str, arguments)])


def test_the_script_shares_the_work_under_torchrun(tiny, tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    options = ["--to", "meta", "--tile-size", "42", "--max-tiles", "2", "--verify", "--inspect"]
    command = [*torchrun, SCRIPT, tiny(), tmp_path / "out", *options]
    output = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert output.returncode == 0, output.stderr
    for line in ("Wrote", "the checksums match", "up to 2 of 42 px", "Meta's code cannot load"):
        assert output.stdout.count(line) == 1
    assert_same_bits(loaded(tmp_path / "out"), loaded(tiny(), 42, 2))


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", SCRIPT, "--help"]
    output = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--tile-size" in output.stdout
    assert " torch" not in output.stderr


def test_dtype_rounds_to_a_neighbour_and_is_stated(tiny, tmp_path):
    convert_command(tiny(), tmp_path / "out", "--to", "hf", "--dtype", "bfloat16")
    exact = safetensors_in(tiny())
    for key, tensor in safetensors_in(tmp_path / "out").items():
        towards_zero = exact[key].view(torch.int32) >> 16
        assert set((tensor.view(torch.int16) - towards_zero).unique().tolist()) <= {0, 1}, key
    assert "float32" not in (tmp_path / "out" / "config.json").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("model", "Give DST"),
        ("model --inspect --tile-size 42", "Give DST"),
        ("model out", "--to hf"),
        ("model out --to hf --tile-size 50", "Use 42 or 56"),
        ("model out --to hf --max-tiles 0", "1 or more"),
        ("model out --to hf --max-tiles 100000", "up to 256"),
        ("model out --to hf --tile-size 1400000", "over the limit of 8192"),
        ("model out --to hf --meta-shards 2", "only to --to meta"),
        ("model out --to meta --meta-shards 8", "do not divide the key-value heads"),
        ("model other --to hf", "--overwrite"),
        ("model model --to hf --overwrite", "would delete the source"),
        ("model . --to hf --overwrite", "would delete the source"),
        ("model notes --to hf --overwrite", "is not a checkpoint"),
        ("model notes/config.json --to hf --overwrite", "is a file"),
    ],
)
def test_a_wrong_command_says_why_and_changes_nothing(
    tiny, tmp_path, monkeypatch, capsys, arguments, message
):
    for name in ("model", "other"):
        shutil.copytree(tiny(), tmp_path / name)
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes" / "config.json").write_text("{}")
    monkeypatch.chdir(tmp_path)
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(SystemExit, match="1"):
        convert_command(*arguments.split())
    assert message in capsys.readouterr().err
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize(
    ("format", "foreign"),
    [
        ("hf", "thesis.txt"),
        ("meta", "run/adapter/adapter_config.json"),
        ("torchtune", "optimizer.pt"),
        ("dcp", "assets/notes.txt"),
    ],
)
def test_overwrite_replaces_a_checkpoint_and_nothing_else(tiny, tmp_path, capsys, format, foreign):
    out = converted(tiny(), tmp_path / "out", format)
    convert_command(tiny(), out, "--to", format, "--overwrite")
    (out / foreign).parent.mkdir(parents=True, exist_ok=True)
    (out / foreign).write_text("mine")
    with pytest.raises(SystemExit, match="1"):
        convert_command(tiny(), out, "--to", format, "--overwrite")
    assert f"would delete {out / foreign.partition('/')[0]}" in capsys.readouterr().err
    assert (out / foreign).read_text() == "mine"


def overwrite_and_die(source, destination, call, number):
    original, calls = getattr(os, call), iter(range(10**6))

    def fatal(*args, **kwargs):
        if next(calls) == number:
            os.kill(os.getpid(), signal.SIGKILL)
        return original(*args, **kwargs)

    setattr(os, call, fatal)
    converted(source, destination, "hf", tile_size=42, overwrite=True)


@pytest.mark.parametrize(
    ("call", "number", "tile_size"), [("pwritev", 50, 28), ("fsync", 2, 28), ("unlink", 6, 42)]
)
def test_a_kill_while_overwriting_leaves_a_whole_checkpoint(
    tiny, tmp_path, call, number, tile_size
):
    out = converted(tiny(), tmp_path / "out", "meta")
    process = process_context().Process(target=overwrite_and_die, args=(tiny(), out, call, number))
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    assert_same_bits(loaded(out), loaded(tiny(), tile_size))

    converted(tiny(), out, "hf", tile_size=42, overwrite=True)
    assert list(tmp_path.iterdir()) == [out]
    assert not list(out.glob("*.pth"))


@pytest.mark.parametrize("format", ["hf", "meta", "torchtune", "dcp"])
def test_an_export_holds_one_tensor_at_a_time(tiny, tmp_path, format):
    source, made = open_source(str(tiny())), []
    shapes = tensor_shapes(source.description.spec)

    class Lazy(dict):
        def __getitem__(self, name):
            assert all(memory() is None for memory in made)
            memory = source.read(name, full_slices(shapes[name])).numpy().copy()
            made.append(weakref.ref(memory))
            return torch.from_numpy(memory)

    save_checkpoint(Lazy(shapes), source.description, source.dtypes, tmp_path / "out", format)
    assert len(made) == len(shapes)
