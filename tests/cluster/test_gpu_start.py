"""A run's and the GPU check's start under CUDA, with mocks in place of the driver."""

import importlib
import os
import subprocess
import sys

import pytest
import torch

from tiletune.errors import UserError
from tiletune.parallel import gpus
from tiletune.parallel.world import local_device


@pytest.fixture
def cuda(monkeypatch):
    def answer(**answers):
        for name, value in answers.items():
            monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)

    monkeypatch.setattr(os, "environ", {"PATH": os.environ["PATH"]})
    answer(is_available=True, device_count=1, set_device=None, get_device_name="V100")
    answer(get_device_capability=(7, 0), get_arch_list=["sm_75", "sm_90a", "compute_120"])
    return answer


def test_a_card_older_than_the_wheel_is_refused(cuda):
    with pytest.raises(UserError, match=r"no kernels for the V100.*wheel for CUDA 12\.6"):
        gpus.start_gpu(local_device())


def test_an_amd_card_that_the_wheel_cannot_see_is_refused(cuda, monkeypatch, tmp_path):
    cuda(is_available=False, device_count=0)
    monkeypatch.setattr(gpus, "_AMD_DRIVER", tmp_path)
    with pytest.raises(UserError, match="ROCm wheel"):
        local_device()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    assert local_device().type == "cpu"


@pytest.mark.parametrize("own", [{}, {"PYTORCH_ALLOC_CONF": "backend:cudaMallocAsync"}])
def test_segments_expand_unless_the_user_set_the_allocator_up(cuda, own):
    os.environ.update(own)
    assert local_device() == torch.device("cuda", 0)
    expected = None if own else "expandable_segments:True"
    assert os.environ.get("PYTORCH_CUDA_ALLOC_CONF") == expected


def test_the_recipes_imports_start_no_library_that_starts_cuda():
    code = (
        "import sys, tiletune.recipes.finetune;"
        "print(sorted({'torchtune', 'bitsandbytes'} & sys.modules.keys()))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


@pytest.mark.parametrize("failing", [None, "tests/smoke/test_whole_runs.py"])
def test_check_gpus_runs_every_check_and_fails_if_one_does(cuda, monkeypatch, capsys, failing):
    monkeypatch.setattr(sys, "argv", ["check_gpus.py"])
    script, started = importlib.import_module("tiletune.scripts.check_gpus"), []

    def run(command, cwd):
        started.append(command)
        assert all((cwd / word).is_file() for word in command if word.endswith(".py"))
        return subprocess.CompletedProcess(command, int(failing in command))

    monkeypatch.setattr(subprocess, "run", run)
    with pytest.raises(SystemExit) as ended:
        script.main()
    assert (ended.value.code, len(started)) == (bool(failing), len(script._CHECKS))
    assert capsys.readouterr().out.count("FAILED") == bool(failing)
