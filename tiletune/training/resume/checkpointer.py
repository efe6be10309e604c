"""A run's resumable state: what goes into a checkpoint, and what comes back."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from threading import Lock

import torch

from checkpoint.adapter.peft import run_record
from checkpoint.errors import ExpectedError
from checkpoint.resume.store import CheckpointStore
from checkpoint.run_layout import CHECKPOINTS, METRICS, saved_steps
from checkpoint.storage.durable import sync
from tiletune.builder.model import ShardedModel
from tiletune.distributed.heartbeat import set_stage
from tiletune.errors import UserError
from tiletune.training.optimizer import optimizer_state
from tiletune.training.outputs.export import adapter_origin
from tiletune.training.resume.state import Progress
from tiletune.training.run import Run

_SECONDS_FOR_AN_UPDATE = 30


class Checkpointer:
    """Also the watchdog's Rescuer. All but `failed`, `changing` and `hold` are collective."""

    def __init__(self, run: Run, model: ShardedModel, optimizer: torch.optim.Optimizer) -> None:
        self.progress = Progress()
        self._run = run
        self._state = optimizer_state(optimizer, model.trainable)
        self._weights = model.resumable(run.lora)
        self._frozen = self._weights.keys() - model.trainable.keys()
        self._saved = Progress()
        self._update_lock, self._saving, self._consistent = Lock(), Lock(), False
        self._store = CheckpointStore(
            run.folder.path / CHECKPOINTS,
            run.config.checkpoint.keep,
            run.target,
            run.start.source.dtypes,
            run.display.say,
        )
        self.failed, self.wait, self.close = self._store.failed, self._store.wait, self._store.close

    def newest(self) -> Progress:
        """The progress of the newest complete checkpoint, or step 0 if there is none."""
        set_stage("checking the checkpoints")
        newest, run = self._store.latest(), self._run
        if newest and newest.step > run.data.steps:
            raise UserError(
                f"{run.folder.path} has reached step {newest.step}, and this run would "
                f"end at {run.data.steps}. Raise train.steps, or choose another output_dir."
            )
        return Progress(**newest.progress["trainer"]) if newest else Progress()

    def restore(self) -> None:
        """Loads the newest complete checkpoint, if there is one."""
        set_stage("resuming")
        with self.changing():
            if restored := self._store.restore(self._weights, self._state):
                self._run.display.say(f"Resumed from step {restored.step}.")
                self._saved = Progress(**restored.progress["trainer"])
                vars(self.progress).update(asdict(self._saved))

    @contextmanager
    def changing(self) -> Iterator[None]:
        """Wraps each change of the weights or progress, so that a half-done one is never saved."""
        with self._update_lock:
            self._consistent = False
            yield
            self._consistent = True

    def save(self) -> None:
        """Starts an asynchronous save, unless nothing has changed since the last."""
        with self._saving:
            if self.progress != self._saved:
                self._save()

    def hold(self) -> int | None:
        locked = self._update_lock.acquire(timeout=_SECONDS_FOR_AN_UPDATE)
        return self.progress.step if locked and self._consistent else None

    def rescue(self) -> str:
        device, fault = self._run.world.device, ""
        # On the usual stream, the copy would queue behind a collective that never ends.
        stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        try:
            with self._saving, torch.cuda.stream(stream):
                # Compare only the step: other ranks may be in its regular save, which this joins.
                if self.progress.step != self._saved.step:
                    self._save()
            self.wait()
        except ExpectedError as error:
            fault = f"{error} "
        step = max(saved_steps(self._run.folder.path), default=0)
        return f"{fault}The run is saved up to step {step}." if step > 0 else fault

    def _save(self) -> None:
        run, progress = self._run, self.progress
        set_stage(f"saving step {progress.step}")
        if run.world.rank == 0:
            with suppress(OSError):  # the weights matter more than their log
                sync(run.folder.path / METRICS)
        record = {
            "trainer": asdict(progress),
            "record": run.folder.record(run.identity),
            "lora": run.lora and run_record(adapter_origin(run), run.lora.layers),
        }
        self._store.save(progress.step, self._weights, self._state, record, self._frozen)
        self._saved = Progress(**asdict(progress))
