"""A run's and the GPU check's start under CUDA, with mocks in place of the driver."""

import importlib
import os
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from tiletune.distributed import mesh
from tiletune.distributed import mesh as process_group
from tiletune.distributed.mesh import local_device
from tiletune.errors import UserError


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
        process_group.start_gpu(local_device())


def test_an_amd_card_that_the_wheel_cannot_see_is_refused(cuda, monkeypatch, tmp_path):
    cuda(is_available=False, device_count=0)
    monkeypatch.setattr(process_group, "_AMD_DRIVER", tmp_path)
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


def test_a_failure_on_one_gpu_leaves_no_process_group_behind(monkeypatch):
    join = dist.init_process_group
    monkeypatch.setattr(dist, "init_process_group", lambda _, **options: join("gloo", **options))
    monkeypatch.setattr(mesh, "start_gpu", lambda _: None)
    with pytest.raises(UserError), mesh.join_ranks(torch.device("cuda", 0), 60):
        raise UserError("A mistake in a notebook")
    assert not dist.is_initialized()


def gpus_that_the_tests_see(environment):
    with patch.object(os, "environ", environment | {"CUDA_VISIBLE_DEVICES": "3"}):
        runpy.run_path(str(Path(__file__).parents[1] / "conftest.py"))
        return os.environ["CUDA_VISIBLE_DEVICES"]


def test_plain_pytest_hides_the_gpus():
    assert gpus_that_the_tests_see({}) == ""


@pytest.mark.parametrize(
    ("cores", "gibibytes", "workers", "failing"),
    [(2, 15, 1, None), (16, 12, 2, "tests/smoke"), (96, 80, 4, "benchmarks.throughput")],
)
def test_check_gpus_suits_the_machine_and_fails_if_a_check_does(
    cuda, monkeypatch, capsys, cores, gibibytes, workers, failing
):
    cuda(get_device_properties=SimpleNamespace(total_memory=gibibytes * 2**30))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(cores))
    monkeypatch.setattr(sys, "argv", ["check_gpus.py"])
    script, started = importlib.import_module("tiletune.scripts.check_gpus"), []

    def run(command, cwd, env):
        started.append(command)
        assert gpus_that_the_tests_see(env) == "3"
        for word in (word for word in command if word.startswith("tests/")):
            path, _, test = word.partition("::")
            assert (cwd / path).exists()
            assert not test or f"def {test.partition('[')[0]}(" in (cwd / path).read_text()
        return subprocess.CompletedProcess(command, int(failing in command))

    monkeypatch.setattr(subprocess, "run", run)
    with pytest.raises(SystemExit) as ended:
        script.main()
    assert (ended.value.code, len(started)) == (bool(failing), 2)
    assert capsys.readouterr().out.count("FAILED") == bool(failing)
    assert {"tests/smoke", f"--numprocesses={workers}"} <= set(started[0])
