"""A seeded error at a random call of our own code, on one rank of two.

TILETUNE_TEST_FAULTS sets the number of seeds per command.
"""

import errno
import json
import os
import random
import shutil
import sys
import threading
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest

import checkpoint
import tiletune
from checkpoint.formats.dcp.folder import verify_dcp
from tests.support.jobs import Job
from tests.support.runs import metrics, overrides
from tiletune.distributed import watchdog

SEEDS = range(int(os.environ.get("TILETUNE_TEST_FAULTS", "2")))
OURS = tuple(str(Path(package.__file__).parent) + os.sep for package in (checkpoint, tiletune))
# Those that carry an error to the other ranks cannot be asked to survive their own.
CARRIERS = ("watchdog.py", "heartbeat.py", "collectives.py", "failures.py")
ERRORS = (OSError(errno.EIO, "Injected"), MemoryError("Injected"), ZeroDivisionError("Injected"))


def trace_calls(log, target=None, error=None):
    """Log each function that runs while the ranks are watched, and raise in the `target` call."""
    calls = {}

    def trace(frame, *_):
        file = frame.f_code.co_filename
        if watchdog._active and file.startswith(OURS) and not file.endswith(CARRIERS):
            name = f"{Path(file).stem}:{frame.f_code.co_qualname}"
            calls[name] = calls.get(name, 0) + 1
            if target is None:
                os.write(descriptor, f"{name}\n".encode())
            elif (name, calls[name]) == target:
                os.write(descriptor, b"raised")
                raise error

    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    threading.settrace(trace)
    sys.settrace(trace)


def contents(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


class Scene:
    """A command on a folder that holds earlier results and a user's file, and its right end."""

    def __init__(self, command, reference, scratch):
        self.command, self._reference, self._scratch = command, reference, scratch
        self.before = scratch / "before"
        if command == "train":
            shutil.copytree(reference.output, self.before)
            (self.before / "final" / "notes.txt").write_text("mine")
        elif command == "convert":
            shutil.copytree(reference.model, self.before)
        else:
            self.before.mkdir()
            (self.before / "notes.txt").write_text("mine")
        self.right = shutil.copytree(self.before, scratch / "right")
        logs = [scratch / f"calls-{rank}" for rank in (0, 1)]
        codes, said = self.run(self.right, dict(enumerate(partial(trace_calls, x) for x in logs)))
        assert codes == [0, 0], said
        self.calls = [log.read_text().split() for log in logs]

    def run(self, output, prepare):
        run = self._reference
        arguments = {
            "train": run.command(output, "train.steps=9", "checkpoint.keep=4"),
            "eval": overrides(run.model, run.data, output, "mesh.tp=2", "--max-new-tokens=2"),
            "convert": [run.output, output, "--to=hf", "--tile-size=42", "--overwrite"],
        }
        log = output.with_suffix(".log")
        with closing(Job([self.command, *arguments[self.command]], log, prepare)) as job:
            return [job.exit_code(0), job.exit_code(1)], job.output()

    def results(self, output):
        if self.command != "train":
            return contents(output)
        changes = json.loads((output / "run.json").read_text())["changes"]
        return contents(output / "final"), metrics(output, "loss"), changes

    def check_unharmed(self, output):
        """Each part is the old one or the new one, whole."""
        if self.command == "eval":
            assert contents(output).items() <= contents(self.right).items()
            assert (output / "notes.txt").exists()
            return
        part = "final" if self.command == "train" else ""
        assert contents(output / part) in [contents(x / part) for x in (self.before, self.right)]
        if self.command == "train":
            assert (output / "checkpoints" / "step-6").is_dir()
            assert metrics(output, "loss")[:6] == metrics(self.before, "loss")
            for step in output.glob("checkpoints/step-*"):
                verify_dcp(step)


@pytest.fixture(scope="module", params=["train", "eval", "convert"])
def scene(request, reference, tmp_path_factory):
    return Scene(request.param, reference, tmp_path_factory.mktemp(request.param))


@pytest.mark.parametrize("seed", SEEDS)
def test_all_ranks_exit_nothing_is_damaged_and_a_rerun_ends_as_if_undisturbed(
    scene, seed, tmp_path
):
    draws = random.Random(f"{scene.command} {seed}")
    rank = draws.randrange(2)
    name = draws.choice(sorted(set(scene.calls[rank])))  # or the innermost loops would get them all
    target = name, draws.randint(1, scene.calls[rank].count(name))
    error, raised = draws.choice(ERRORS), tmp_path / "raised"
    print(f"{error!r} on rank {rank}, in call {target}")
    output = shutil.copytree(scene.before, tmp_path / "out")

    codes, said = scene.run(output, {rank: partial(trace_calls, raised, target, error)})
    assert raised.read_text() == "raised"
    # Both succeed where the error is one that the code expects and works around.
    assert codes in ([1, 1], [0, 0]), said
    assert codes == [0, 0] or "Injected" in said, said
    scene.check_unharmed(output)
    if codes == [1, 1]:
        codes, said = scene.run(output, {})
        assert codes == [0, 0], said
    assert scene.results(output) == scene.results(scene.right)
