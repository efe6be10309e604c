"""A run's state apart from its tensors: its progress, and the history of its settings."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, NamedTuple

from tiletune.config.schema import Config

Settings = dict[str, Any]


@dataclass
class Progress:
    """With the weights and the optimizer, all the state of a run. The rest follows from `step`."""

    step: int = 0
    # The step's metrics, if the run stopped before its validation was over.
    unlogged: dict[str, float | None] | None = None
    skipped_in_a_row: int = 0
    idle_steps: int = 0  # steps that changed no weight
    # The settings under which the run diverged, so that an automatic restart does not retry them.
    diverged_with: str | None = None
    best_metric: str = "loss"
    best_loss: float | None = None  # or the negative of that metric's best score
    validations_since_best: int = 0
    loss_scale: float | None = None
    steps_at_loss_scale: int = 0
    memory_budget: int | None = None  # the bytes that `auto` tuned the last step for

    def is_out_of_patience(self, patience: int | None) -> bool:
        return patience is not None and self.validations_since_best >= patience

    @property
    def logged_step(self) -> int:
        return self.step - (self.unlogged is not None)


class Change(NamedTuple):
    after_step: int
    key: str
    was: Any
    now: Any

    def __str__(self) -> str:
        return f"{self.key} from {self.was} to {self.now}"


@dataclass
class History:
    settings: Settings = field(default_factory=dict)  # the latest
    changes: list[Change] = field(default_factory=list)
    defaulted: Sequence[str] = ()  # the settings that the user did not give

    def keep_defaults(self, config: Config) -> None:
        """A key that was left out both then and now keeps its old default."""
        for key in config.defaulted.intersection(self.defaulted, self.settings):
            *sections, name = key.split(".")
            setattr(reduce(getattr, sections, config), name, self.settings[key])

    def differences(self, settings: Settings, step: int) -> list[Change]:
        """A key that an earlier release lacked is no difference."""
        known = ((key, was) for key, was in self.settings.items() if key in settings)
        return [Change(step, key, was, settings[key]) for key, was in known if was != settings[key]]

    def go_on(self, settings: Settings, step: int) -> list[Change]:
        """Records the changes on resuming from `step`, and forgets those of unsaved steps."""
        while self.changes and self.changes[-1].after_step >= step:
            undone = self.changes.pop()
            self.settings[undone.key] = undone.was
        changes = self.differences(settings, step) if step else []
        self.settings, self.changes = settings, self.changes + changes
        return changes
