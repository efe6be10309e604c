"""Bad input ends with one message that names the cause, before any weight is read."""

import os
import shutil
import socket
import subprocess
import sys
from contextlib import closing

import pytest
import torch

from tests.support.ranks import Ranks
from tests.support.runs import (
    overrides,
    refusal,
    run_command,
    run_recipe,
    torchrun_command,
    write_dataset,
)
from tiletune.cli import main
from tiletune.config.load import compose_config
from tiletune.training import train_step


@pytest.fixture(scope="module")
def weightless(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("weightless") / "model"
    return shutil.copytree(tiny(), folder, ignore=shutil.ignore_patterns("*.safetensors"))


@pytest.mark.parametrize(
    ("size", "override", "named"),
    [
        (1, "model.tilesize=70", "Did you mean model.tile_size?"),
        (1, "lr=1", "Did you mean optimizer.lr?"),
        (1, "train.steps=five", "train.steps"),
        (1, "train.steps", "KEY=VALUE"),
        (1, "train.trainable=[encoder,vision]", "train.trainable cannot be vision"),
        (1, "train.trainable=[]", "train.trainable is empty"),
        (1, "train.batch_size=0", "train.batch_size cannot be 0"),
        (1, "lora.alpha=8", "lora.rank is 0"),
        (1, "validation.keep_best=true", "need validation data"),
        (2, "checkpoint.path=/no/such/model", "/no/such/model"),
        (2, "data.path=/no/such.jsonl", "/no/such.jsonl"),
        (1, "validation.path=/no/such.jsonl", "validation.path is '/no/such.jsonl'"),
        (1, "model.max_tiles=100000", "up to 256"),
        (2, "model.tile_size=75", "Use 70 or 84"),
        (3, "mesh.tp=2", "does not divide the world size, 3"),
        (3, "mesh.tp=3", "does not divide the decoder's 4 heads"),
        (4, "mesh.tp=4", "2 key-value heads"),
        (2, "mesh.replicate=4", "mesh.replicate=4"),
    ],
)
def test_every_rank_refuses_alike(ranks, weightless, tmp_path, size, override, named):
    pairs = overrides(weightless, write_dataset(tmp_path), tmp_path / "run", override)
    [message] = set(ranks(size).run(refusal, pairs))
    assert named in message and "\n" not in message


def test_under_torchrun_the_message_is_printed_once(weightless, tmp_path):
    pairs = overrides(weightless, tmp_path / "absent.jsonl", tmp_path / "run")
    done = run_command(torchrun_command(2, pairs))
    assert done.returncode != 0
    assert done.stderr.count("error: data.path") == 1 and "absent.jsonl" in done.stderr


@pytest.mark.parametrize("speakers", [(0, 1), (1,)])
def test_another_rank_speaks_only_if_rank_0_did_not(tmp_path, monkeypatch, capsys, speakers):
    monkeypatch.setattr("tiletune.exiting._SECONDS_FOR_RANK_ZERO", 0)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    for rank in speakers:
        monkeypatch.setenv("RANK", str(rank))
        monkeypatch.setenv("TORCHELASTIC_ERROR_FILE", str(tmp_path / str(rank) / "error.json"))
        with pytest.raises(SystemExit, match="1"):
            main(["train"])
    assert capsys.readouterr().err.count("is required") == 1


@pytest.mark.parametrize(
    ("command", "limit"),
    [
        ("plan --gpus=10000000000", "16,384"),
        ("plan --gpus=2 --tokens=10000000000", "1,048,576"),
        ("plan --gpus=2 data.max_tokens=10000000000 --images=1", "1,048,576"),
        ("plan --gpus=2 --images=10000000000", "256"),
        ("plan --gpus=2 --gpu-memory=nan", "65,536"),
        ("eval --max-new-tokens=10000000000", "131,072"),
        ("generate --prompt=Hi --max-new-tokens=10000000000", "131,072"),
        ("train --nproc-per-node=10000000000", "512"),
    ],
)
def test_an_absurd_flag_is_refused_with_its_limit(weightless, tmp_path, capsys, command, limit):
    with pytest.raises(SystemExit, match="1"):
        main([*command.split(), *overrides(weightless, tmp_path / "absent.jsonl", tmp_path)])
    assert f"up to the limit of {limit}." in capsys.readouterr().err


def test_a_required_key_is_named(capsys):
    with pytest.raises(SystemExit, match="1"):
        main(["train", "checkpoint.path=a", "data.path=b"])
    assert capsys.readouterr().err.startswith("error: output_dir is required")


@pytest.mark.parametrize("path", ["a b/é (1).jsonl", "lr=3,x/it's", "data/*.jsonl", "007", "~/x"])
def test_paths_need_no_quoting(path):
    assert compose_config([f"data.path={path}"]).data.path == path


@pytest.mark.parametrize("name", ["final/notes.txt", "README.md"])
def test_someone_elses_files_are_not_overwritten(ranks, tiny, tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    pairs = overrides(tiny(), write_dataset(tmp_path / "data"), tmp_path)
    assert "Choose another output_dir" in ranks(1).run(refusal, pairs)[0]
    assert (tmp_path / name).read_text() == "mine"


def test_a_finished_run_is_neither_started_over_nor_nested_in(ranks, tiny, tmp_path):
    pairs = overrides(tiny(), write_dataset(tmp_path), tmp_path / "run", "checkpoint.every=0")
    ranks(1).run(run_recipe, pairs)
    assert "holds a finished run" in ranks(1).run(refusal, [*pairs, "train.steps=0"])[0]
    nested = f"output_dir={tmp_path / 'run' / 'final' / 'more'}"
    assert "belongs to the run" in ranks(1).run(refusal, [*pairs, nested])[0]


def run_out_of_memory(pairs):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(train_step, "summed_loss", lambda *_: torch.empty(2**60, dtype=torch.uint8))
        return refusal(pairs)


def test_running_out_of_memory_points_to_the_planner_and_the_folder_stays_usable(
    ranks, tiny, tmp_path
):
    pairs = overrides(tiny(), write_dataset(tmp_path), tmp_path / "run", "train.steps=1")
    assert "tiletune plan --gpus 1" in ranks(1).run(run_out_of_memory, pairs)[0]
    ranks(1).run(run_recipe, [*pairs, "train.batch_size=1"])
    assert (tmp_path / "run" / "final").is_dir()


@pytest.mark.parametrize(
    "command", ["train", "convert", "check-data", "generate", "eval", "plan", "demo"]
)
def test_help_does_not_import_torch(command):
    program = "import sys; sys.modules['torch'] = None; from tiletune.cli import main; main()"
    done = subprocess.run(
        [sys.executable, "-c", program, command, "--help"], capture_output=True, text=True
    )
    assert done.returncode == 0 and f"usage: tiletune {command}" in done.stdout


def without_a_wandb_login(pairs, home):
    with pytest.MonkeyPatch.context() as patch, socket.socket() as closed:
        for name in [name for name in os.environ if name.startswith("WANDB_")]:
            patch.delenv(name)
        # A port of our own that refuses, in case it should try after all.
        closed.bind(("127.0.0.1", 0))
        patch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{closed.getsockname()[1]}")
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        patch.setenv("HOME", str(home))
        patch.setattr("tiletune.recipes.finetune.load_starting_weights", None)
        return refusal(pairs)


def test_wandb_without_a_login_is_refused_before_the_load(tiny, tmp_path):
    pairs = overrides(tiny(), write_dataset(tmp_path), tmp_path / "run", "log.wandb=true")
    with closing(Ranks(1)) as fresh:  # wandb keeps its first settings
        assert "wandb login" in fresh.run(without_a_wandb_login, pairs, tmp_path)[0]


def test_a_torchtune_that_cannot_be_imported_is_explained(tiny, tmp_path, monkeypatch):
    for name in [name for name in sys.modules if name.startswith("tiletune.models.mllama.model")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "torchtune.modules", None)
    assert "torchao before 0.16" in refusal(overrides(tiny(), write_dataset(tmp_path), tmp_path))


def test_generate_explains_running_out_of_memory(tiny, monkeypatch, capsys):
    monkeypatch.setattr(
        "tiletune.inference.generate.stream_reply", lambda *_: torch.empty(2**60, dtype=torch.uint8)
    )
    with pytest.raises(SystemExit, match="1"):
        main(["generate", f"checkpoint.path={tiny()}", "--prompt=Hi"])
    assert "\nerror: Out of memory in generating" in capsys.readouterr().err
