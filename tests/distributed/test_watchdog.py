"""Stalls and lone failures in the real commands' processes, with no launcher to end them."""

import os
import signal
import time
from contextlib import ExitStack, closing
from functools import partial

import pytest

from tests.support.jobs import Job, on_call
from tests.support.runs import overrides, write_dataset
from tiletune.distributed import mesh

TIMEOUT = 4
WRITE, EVAL = "checkpoint.storage.regions.Region.write", "tiletune.inference.evaluate.job"


def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)


def stick():
    time.sleep(600)


def fail():
    raise OSError(24, "Too many open files")


@pytest.fixture
def start(shallow, tmp_path):
    """`start(command, trouble, *keys)` runs on two ranks, of which rank 1 has the trouble."""
    data = write_dataset(tmp_path / "data")
    with ExitStack() as jobs:

        def launch(command, trouble, *keys):
            pairs = overrides(shallow(), data, tmp_path / "out", f"mesh.timeout={TIMEOUT}", *keys)
            if command == "convert":
                pairs = [shallow(), tmp_path / "out", "--to=hf", f"--timeout={TIMEOUT}"]
            job = Job([command, *pairs], tmp_path / "log", {1: trouble})
            return jobs.enter_context(closing(job))

        yield launch


@pytest.mark.parametrize(
    ("command", "trouble", "stage"),
    [
        (
            "train",
            ("checkpoint.formats.dcp.writer.DataFile.append", 3, freeze),
            ", and last answered",
        ),
        ("train", (WRITE, 3, stick), " in writing final/"),
        ("eval", (f"{EVAL}.load_for_inference", 1, stick), " in opening the checkpoint"),
        ("convert", (WRITE, 3, freeze), ", and last answered"),
    ],
)
def test_a_rank_that_makes_no_progress_is_named(start, command, trouble, stage):
    job = start(command, partial(on_call, *trouble))
    assert job.exit_code(0) == 1
    assert f"Rank 1 made no progress for {TIMEOUT} s{stage}" in job.output()
    assert "Rank 0 made" not in job.output()
    if trouble[-1] is stick:
        assert job.exit_code(1) == 1


def cut_link():
    on_call("torch.distributed.all_to_all_single", 1, stick)


def test_a_link_that_does_not_open_ends_the_run_long_before_its_timeout(shallow, tmp_path):
    keys = overrides(
        shallow(), write_dataset(tmp_path / "data"), tmp_path / "out", "mesh.timeout=900"
    )
    troubles = {0: hurry, 1: partial(hurry, then=cut_link)}
    with closing(Job(["train", *keys], tmp_path / "log", troubles)) as job:
        assert (job.exit_code(0), job.exit_code(1)) == (1, 1)
        assert f"no progress for {TIMEOUT} s in the first exchange between ranks" in job.output()


def hurry(then=lambda: None):
    mesh._SECONDS_TO_CONNECT = TIMEOUT
    then()


def slow_writes():
    for number in range(1, 6):
        on_call(WRITE, number, partial(time.sleep, TIMEOUT / 3))


def test_a_slow_rank_is_waited_for(start):
    job = start("convert", slow_writes)
    assert (job.exit_code(0), job.exit_code(1)) == (0, 0), job.output()


@pytest.mark.parametrize("tp", [1, 2])
def test_one_ranks_failure_ends_an_eval_on_all(start, tp):
    job = start(
        "eval",
        partial(on_call, "tiletune.inference.decoding.DecodeBatch.prefill", 1, fail),
        f"mesh.tp={tp}",
    )
    assert (job.exit_code(0), job.exit_code(1)) == (1, 1)
    assert "error: Rank 1 failed: Too many open files" in job.output()
    assert "Traceback" not in job.output()


def exhaust_memory():
    raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")


def test_a_failure_on_one_rank_in_mid_step_saves_the_last_step_on_all(start, tmp_path):
    trouble = partial(on_call, "tiletune.training.train_step.summed_loss", 3, exhaust_memory)
    job = start("train", trouble, "checkpoint.every=0", "mesh.timeout=900")
    assert (job.exit_code(0), job.exit_code(1)) == (1, 1)
    assert "Out of memory in step 3" in job.output() and "saved up to step 2" in job.output()
    assert os.listdir(tmp_path / "out" / "checkpoints") == ["step-2"]
