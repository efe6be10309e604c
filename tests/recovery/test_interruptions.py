"""Signals and failures, sent to the real recipe's processes. The oracle is an undisturbed run."""

import os
import resource
import signal
import subprocess
import time

from tests.support.runs import refusal, run_recipe, torchrun_command
from tiletune.scripts.kill_and_resume import check_identical, kill_and_resume, saved_steps
from tiletune.training.outputs.metrics import read_metrics

# The learning rate does not depend on the length, so a run can be cut short afterwards.
ENDLESS = ("train.steps=10000", "optimizer.schedule=constant", "optimizer.warmup=0")


def test_random_kills_change_nothing(reference, start):
    tally = kill_and_resume(start, reference.output, ["save", "step", "save", "export"], seed=0)
    assert tally.total() == 4


def test_sigterm_to_torchrun_saves_the_current_step_and_exits(reference, ranks, tmp_path):
    output, undisturbed = tmp_path / "out", tmp_path / "undisturbed"
    more = (*ENDLESS, "checkpoint.every=5000", "data.workers=1")
    command = torchrun_command(2, reference.command(output, *more))
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as launcher:
        try:
            deadline = time.monotonic() + 300
            while len(read_metrics(output)) < 2 and launcher.poll() is None:
                assert time.monotonic() < deadline
                time.sleep(0.05)
        finally:
            launcher.terminate()
        said, _ = launcher.communicate(timeout=120)
    step = len(read_metrics(output))
    assert saved_steps(output) == [step]
    assert f"SIGTERM stopped the run. The run is saved up to step {step}." in said
    for folder in (output, undisturbed):
        ranks(2).run(run_recipe, reference.command(folder, *ENDLESS, f"train.steps={step + 1}"))
    check_identical(output, undisturbed)


def test_when_one_rank_dies_during_a_save_the_others_exit(start, tmp_path):
    job = start(tmp_path / "out", *ENDLESS, "checkpoint.every=1", ranks=3)
    assert job.wait_for(lambda: any(job.output.glob("checkpoints/.step-[2-9]*")), 300)
    job.ranks[1].kill()
    assert job.exit_codes(60) == [1, -signal.SIGKILL, 1]
    assert saved_steps(job.output)
    assert "Lost contact with another rank" in job.log.read_text()
    assert "Traceback" not in job.log.read_text()


def test_a_full_disk_ends_all_ranks_with_the_cause_and_costs_no_checkpoint(
    reference, ranks, start, tmp_path
):
    job = start(reference.as_of(2, tmp_path / "out"), "checkpoint.keep=1")
    resource.prlimit(job.ranks[1].pid, resource.RLIMIT_FSIZE, (100_000, 100_000))
    assert job.exit_codes(300) == [1, 1]
    assert "__1_0.distcp: File too large" in job.log.read_text()
    assert os.listdir(job.output / "checkpoints") == ["step-2"]
    ranks(2).run(run_recipe, reference.command(job.output))
    check_identical(job.output, reference.output)


def test_a_second_live_run_is_refused_and_disturbs_nothing(reference, ranks, start, tmp_path):
    job = start(tmp_path / "out", *ENDLESS, "checkpoint.every=1", ranks=1)
    assert job.wait_for(lambda: saved_steps(job.output), 300)
    for message in ranks(2).run(refusal, reference.command(job.output, *ENDLESS)):
        assert f"Another run (process {job.ranks[0].pid} " in message
    job.ranks[0].terminate()
    assert job.exit_codes(120) == [128 + signal.SIGTERM]
    assert saved_steps(job.output)[-1] == len(read_metrics(job.output))
