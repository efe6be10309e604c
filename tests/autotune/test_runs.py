"""`auto` in a run: the memory that it finds, and what a resume keeps."""

import io
import json
import shutil
from contextlib import redirect_stdout
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

from tests.support.runs import ROWS, metrics, overrides, run_recipe, stored_tensors, write_dataset
from tiletune.autotune import device, tuner
from tiletune.config.load import compose_config

GIB = 2**30


def test_a_gpus_other_tenants_count(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (11 * GIB, 80 * GIB))
    assert device.free_bytes(torch.device("cuda")) == device.usable_bytes(11.5 * GIB, 1)


@pytest.mark.parametrize(
    ("files", "free"),
    [
        ({}, 64),
        ({"memory.max": "max", "memory.stat": f"anon {GIB}\nfile 7\n"}, 64),
        ({"memory.max": f"{8 * GIB}\n", "memory.stat": f"anon {GIB}\nfile {6 * GIB}\n"}, 7),
        ({"memory/memory.limit_in_bytes": 4 * GIB, "memory/memory.stat": f"total_rss {GIB}"}, 3),
    ],
)
def test_so_does_a_containers_limit(monkeypatch, tmp_path, files, free):
    (tmp_path / "memory").mkdir()
    for name, content in files.items():
        (tmp_path / name).write_text(str(content))
    monkeypatch.setattr(device, "_CGROUP", tmp_path)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=64 * GIB))
    assert device.free_host_bytes() == free * GIB


def run_with_free(pairs, mebibytes):
    """The summary's lines. `mebibytes` has each rank's."""
    free = int(mebibytes[torch.distributed.get_rank()] * 2**20)
    with patch.object(tuner, "free_bytes", lambda _: free), redirect_stdout(io.StringIO()) as said:
        run_recipe(pairs)
    names = ("micro-batch", "checkpointing", "CUDA graphs", "workers")
    return [line for line in said.getvalue().splitlines() if line.startswith(names)]


@pytest.fixture
def keys(tiny, tmp_path):
    data, more = (
        write_dataset(tmp_path / "data"),
        (f"train.batch_size={len(ROWS)}", "train.steps=4"),
    )
    return lambda name: overrides(tiny(), data, tmp_path / name, *more, "checkpoint.every=2")


def test_a_resume_has_the_same_bits_when_somewhat_more_memory_is_free(ranks, keys, tmp_path):
    [tight], [roomy] = (ranks(1).run(run_with_free, keys(f"{m}"), [m]) for m in (2, 3.5))
    assert len(tight) == 4 and tight[:2] != roomy[:2]
    losses, weights = metrics(tmp_path / "2", "loss"), stored_tensors(tmp_path / "2" / "final")
    assert losses == pytest.approx(metrics(tmp_path / "3.5", "loss"), abs=1e-5)
    for name in ("checkpoints/step-4", "final"):
        shutil.rmtree(tmp_path / "2" / name)
    assert ranks(1).run(run_with_free, keys("2"), [3.5]) == [tight]
    assert metrics(tmp_path / "2", "loss") == losses
    torch.testing.assert_close(stored_tensors(tmp_path / "2" / "final"), weights, atol=0, rtol=0)


def test_ranks_go_by_the_one_with_the_least(ranks, keys):
    uneven, even = (ranks(2).run(run_with_free, keys(f"{m}"), [m, 1.5])[0] for m in (999, 1.5))
    assert uneven == even


def test_a_key_that_is_left_out_keeps_the_default_that_the_run_had(ranks, keys, tmp_path):
    def settings():
        return json.loads((tmp_path / "run" / "run.json").read_text())["settings"]

    ranks(1).run(run_recipe, [*keys("run"), "train.steps=1", "optimizer.eps=1e-6"])
    record = json.loads((tmp_path / "run" / "run.json").read_text())
    record["settings"]["train.max_skipped_steps"] = 7  # as if that had been its default
    (tmp_path / "run" / "run.json").write_text(json.dumps(record))
    ranks(1).run(run_recipe, [*keys("run"), "train.steps=2"])
    assert (settings()["train.max_skipped_steps"], settings()["optimizer.eps"]) == (7, 1e-8)
    ranks(1).run(run_recipe, [*keys("run"), "train.steps=3", "train.max_skipped_steps=5"])
    assert settings()["train.max_skipped_steps"] == 5


def test_a_key_that_a_command_or_any_config_sets_is_not_left_out(tmp_path):
    (tmp_path / "own.yaml").write_text("defaults: [11b_lora]\ntrain: {micro_batch_size: auto}\n")
    own = compose_config(["data.workers=auto"], str(tmp_path / "own.yaml")).defaulted
    assert "train.activation_checkpointing" in own
    assert not {"train.micro_batch_size", "data.workers"} & own
    assert "mesh.cpu_offload" not in compose_config([], "11b_lora_offload").defaulted
