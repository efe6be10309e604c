"""How far a run has come."""

from dataclasses import dataclass


@dataclass
class Progress:
    """With the weights and the optimizer, all the state of a run. The rest follows from `step`."""

    step: int = 0
    # The step's metrics, if the run stopped before its validation was over.
    unlogged: dict[str, float | None] | None = None
    skipped_in_a_row: int = 0
    idle_steps: int = 0  # those that changed no weight
    # The settings under which too many were skipped. An automatic restart must not try again.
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
