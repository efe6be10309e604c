"""The trainer's interface to SFT and DPO."""

from functools import partial

from tiletune.builder.model import ShardedModel
from tiletune.training.dataloader import RunDataLoader
from tiletune.training.datasets import Split
from tiletune.training.objectives.dpo import preference_loss
from tiletune.training.objectives.loss import SUPERVISED, Loss
from tiletune.training.objectives.reference import Reference
from tiletune.training.run import Run


class Objective:
    """Supervised training, unless a subclass says otherwise."""

    needs_starting_weights = False  # True if `prepare` needs them even when the run resumes

    def __init__(self, run: Run) -> None:
        self._run = run

    def prepare(self, model: ShardedModel, dataloader: RunDataLoader) -> None:
        """Collective, at every launch and before any step."""

    def loss_on(self, split: Split) -> Loss:
        return SUPERVISED


class Preference(Objective):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._reference = Reference(run)
        self.needs_starting_weights = not self._reference.is_whole

    def prepare(self, model: ShardedModel, dataloader: RunDataLoader) -> None:
        self._reference.complete(model, dataloader)

    def loss_on(self, split: Split) -> Loss:
        return preference_loss(self._run.config, partial(self._reference.of_rows, split))


def open_objective(run: Run) -> Objective:
    """Collective."""
    return Preference(run) if run.config.train.objective == "dpo" else Objective(run)
