import os
import subprocess
from pathlib import Path

import pytest
import torch.distributed as dist
from torch.distributed.run import parse_args

from checkpoint.open import describe
from tests.support.runs import refusal, write_dataset
from tiletune.config.schema import MeshConfig
from tiletune.distributed.mesh import check_mesh, local_device
from tiletune.errors import UserError
from tiletune.training.resume import run_folder

SLURM_SCRIPT = Path(__file__).parents[2] / "scripts" / "slurm.sh"


def test_tp_across_nodes_is_refused(tiny):
    with pytest.raises(UserError, match="TP must stay within one"):
        check_mesh(MeshConfig(tp=2), describe(str(tiny())).spec, ranks=2, ranks_per_node=1)


def train_on_a_local_disk(pairs, disks):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(run_folder, "_SHARING_SECONDS", 0.2)
        patch.chdir(disks[dist.get_rank()])
        return refusal([*pairs, "output_dir=run"])


def test_an_output_folder_that_nodes_do_not_share_is_refused(ranks, tiny, tmp_path):
    disks = [tmp_path / "first", tmp_path / "second"]
    for disk in disks:
        (disk / "run").mkdir(parents=True)
    pairs = [f"checkpoint.path={tiny()}", f"data.path={write_dataset(tmp_path)}"]
    for message in ranks(2).run(train_on_a_local_disk, pairs, disks):
        assert "file system that all nodes share" in message


def test_the_slurm_script_builds_a_command_that_torchrun_accepts(tmp_path):
    for name, body in (("scontrol", "printf 'a1\\na2\\n'"), ("srun", "printf '%s\\n' \"$@\"")):
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    job = {"SLURM_JOB_NODELIST": "a[1-2]", "SLURM_JOB_NUM_NODES": "2", "SLURM_JOB_ID": "7"}
    arguments = ["--config", "90b_full", "output_dir=a b"]
    printed = subprocess.check_output(
        [SLURM_SCRIPT, *arguments], env={**job, "PATH": f"{tmp_path}:{os.defpath}"}, text=True
    )
    options = parse_args(printed.splitlines()[1:])
    assert (options.nnodes, options.rdzv_endpoint, options.max_restarts) == ("2", "a1:29500", 3)
    assert options.training_script_args == arguments


def test_gpus_that_the_driver_is_too_old_for_are_not_passed_over(monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 8)
    with pytest.raises(UserError, match=r"has 8 GPUs.*Update the driver"):
        local_device()
