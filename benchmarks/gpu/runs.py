"""Running tiletune and the peers, and timing both by one clock."""

import os
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import torch

from benchmarks.gpu.inputs import Inputs
from benchmarks.gpu.process import Process, Record
from benchmarks.gpu.workloads import BATCH_SIZE, Case, Prediction, StepConfig, Steps, Workload
from benchmarks.whole_11b import ballast
from checkpoint.run_layout import METRICS

_TILETUNE = [sys.executable, "-c", "from tiletune.cli import main; main()"]
_PEER_SCRIPT = Path(__file__).with_name("peer.py")


class Result(NamedTuple):
    step_seconds: Sequence[float]  # of the timed steps
    peak_memory_bytes: float
    seconds_to_first_step: float
    first_loss: float
    setting: StepConfig | None = None

    @property
    def samples_per_second(self) -> float:
        # Lines that appear between two polls have the same time.
        return BATCH_SIZE / max(fmean(self.step_seconds), 1e-9)


def result_of(
    records: Sequence[Record], steps: Steps, started: float, setting: StepConfig | None = None
) -> Result:
    """From one record for each step."""
    ends = [record.time for record in records[steps.warmup - 1 : steps.total]]
    return Result(
        step_seconds=[later - earlier for earlier, later in pairwise(ends)],
        peak_memory_bytes=max(record.values["peak_memory_bytes"] or 0 for record in records),
        seconds_to_first_step=records[0].time - started,
        first_loss=records[0].values["loss"] or float("nan"),
        setting=setting,
    )


def run_tiletune(
    workload: Workload, case: Case, inputs: Inputs, output_dir: Path, timeout: float
) -> Result:
    """The whole command, with its default speed settings."""
    command = [*_TILETUNE, "train", f"--config={workload.config}", "--nproc-per-node=1"]
    command += [f"checkpoint.path={inputs.checkpoint}", f"data.path={inputs.dataset}"]
    command += [f"output_dir={output_dir}", f"train.batch_size={BATCH_SIZE}"]
    command += [f"train.steps={workload.train_steps}", "data.shuffle=false"]
    command += ["checkpoint.every=0", "lora.merge=false", *workload.keys]
    with _free_memory_limit(case.free_gib), closing(Process(command, output_dir)) as process:
        records = list(process.records(timeout))
    if len(records) != workload.train_steps:
        raise process.error(f"logged {len(records)} steps of {workload.train_steps}")
    return result_of(records, workload.steps, process.started)


@contextmanager
def _free_memory_limit(gib: float | None) -> Iterator[None]:
    """A GPU that has less free is left as it is."""
    if not (gib and torch.cuda.is_available() and torch.cuda.mem_get_info()[0] > gib * 2**30):
        yield
        return
    held = ballast(gib)
    try:
        yield
    finally:
        del held
        torch.cuda.empty_cache()


class Peer:
    """One peer on one workload. It starts importing at once, and then waits for `run`."""

    def __init__(
        self, name: str, workload: Workload, folder: Path, python: str, pythonpath: str
    ) -> None:
        self.name, self.workload = name, workload
        self._import_seconds = 0.0
        folder.mkdir()
        # It works in `folder`, since Unsloth writes its generated modules where it starts.
        paths = [os.path.abspath(path) for path in pythonpath.split(os.pathsep) if path]
        env = {**os.environ, "PYTHONPATH": os.pathsep.join(paths)}
        env["UNSLOTH_DISABLE_STATISTICS"] = "1"
        command = [python, str(_PEER_SCRIPT), name, str(folder / METRICS)]
        self._process = Process(command, folder, cwd=folder, env=env)

    def wait_for_imports(self, timeout: float) -> bool:
        """False if it is not installed."""
        for record in self._process.records(timeout):
            self._import_seconds = record.values["seconds"]
            return True
        return False

    def run(self, inputs: Inputs, timeout: float) -> Iterator[tuple[Case, Result | None]]:
        """Each case as it ends. None if every setting ran out of memory."""
        steps, turn_started = self.workload.peer_steps, time.monotonic()
        self._process.send(
            {
                "checkpoint": str(inputs.checkpoint),
                "dataset": str(inputs.dataset),
                "load_in_4bit": self.workload.load_in_4bit,
                "batch_size": BATCH_SIZE,
                "steps": steps.total,
                "cases": [case.peer_settings for case in self.workload.cases],
            }
        )
        records = self._process.records(timeout)

        def next_record() -> Record:
            if record := next(records, None):
                return record
            raise self._process.error("exited before its last step")

        previous = next_record()  # the model is loaded
        startup = self._import_seconds + previous.time - turn_started
        for case in self.workload.cases:
            result = None
            for setting in case.peer_settings:
                started, done = previous.time - startup, list[Record]()
                while len(done) < steps.total and "loss" in (previous := next_record()).values:
                    done.append(previous)
                if len(done) == steps.total:
                    result = result_of(done, steps, started, setting)
                    break
            yield case, result

    def close(self) -> None:
        self._process.close()


def run_prediction(prediction: Prediction, checkpoint: Path, folder: Path, timeout: float) -> str:
    """The benchmark's line with both speeds. It has a process of its own, which frees the GPU."""
    command = [sys.executable, "-m", "benchmarks.inference", f"--checkpoint={checkpoint}"]
    command += [f"--images={prediction.images}", f"--rows={prediction.rows}"]
    command += ["--batch-sizes", *map(str, prediction.peer_batch_sizes)]
    with closing(Process(command, folder, cwd=Path(__file__).parents[2])) as process:
        list(process.records(timeout))
    return next(line for line in process.output() if line.startswith("Rows per second"))
