"""A run's resumable state: what goes into a checkpoint, and what comes back."""

from dataclasses import asdict, dataclass

import torch

from checkpoint.adapter.files import run_record
from checkpoint.resumable.store import CheckpointStore
from checkpoint.run_layout import CHECKPOINTS
from tiletune.errors import UserError
from tiletune.training.building import ShardedModel
from tiletune.training.export import adapter_origin
from tiletune.training.metrics import Metrics
from tiletune.training.optimizer import optimizer_state
from tiletune.training.run import Run


@dataclass
class Progress:
    """With the weights and the optimizer, all the state of a run. The rest follows from `step`."""

    step: int = 0
    # The step's metrics, if the run stopped before its validation was over.
    unlogged: Metrics | None = None
    skipped_in_a_row: int = 0
    # The settings under which too many were skipped. An automatic restart must not try again.
    diverged_with: str | None = None
    best_loss: float | None = None
    validations_since_best: int = 0


class Saver:
    """Every method but `failed` is collective."""

    def __init__(self, run: Run, model: ShardedModel, optimizer: torch.optim.Optimizer) -> None:
        self._run = run
        self._state = optimizer_state(optimizer, model.trainable)
        self._weights = model.resumable(run.lora)
        self._frozen = self._weights.keys() - model.trainable.keys()
        self._saved = Progress()
        self._store = CheckpointStore(
            run.folder.path / CHECKPOINTS,
            run.config.checkpoint.keep,
            run.target,
            run.start.source.dtypes,
            run.display.say,
        )
        self.failed, self.wait, self.close = self._store.failed, self._store.wait, self._store.close

    def has_every_weight(self) -> bool:
        return self._store.latest() is not None and not self._run.lora

    def restore(self) -> Progress:
        """Load the newest whole checkpoint, if there is one."""
        restored, run = self._store.restore(self._weights, self._state), self._run
        if restored is None:
            return Progress()
        if restored.step > run.data.steps:
            raise UserError(
                f"{run.folder.path} has reached step {restored.step}, and this run would "
                f"end at {run.data.steps}. Raise train.steps, or choose another output_dir."
            )
        run.display.say(f"Resumed from step {restored.step}.")
        self._saved = Progress(**restored.progress["trainer"])
        return Progress(**asdict(self._saved))

    def save(self, progress: Progress) -> None:
        """In the background."""
        if progress == self._saved:
            return
        run = self._run
        record = {
            "trainer": asdict(progress),
            "record": run.folder.record(run.identity),
            "lora": run.lora and run_record(adapter_origin(run), run.lora.layers),
        }
        self._store.save(progress.step, self._weights, self._state, record, self._frozen)
        self._saved = Progress(**asdict(progress))
