"""fp16's loss scale. It lives in the run's progress, so a resume goes on with it."""

import math
from dataclasses import dataclass

import torch

from tiletune.training.resuming.progress import Progress

# Those of torch's GradScaler.
_FIRST, _STEPS_TO_DOUBLE = 2.0**16, 2000
_LOWEST = 2.0**-8


@dataclass
class LossScale:
    """Of one step. Unlike GradScaler, it takes an overflowing step again, so no batch is lost."""

    value: float
    steady_steps: int
    is_used: bool

    @classmethod
    def of(cls, progress: Progress, dtype: torch.dtype) -> "LossScale":
        if dtype != torch.float16:
            return cls(1.0, 0, is_used=False)
        return cls(progress.loss_scale or _FIRST, progress.steps_at_loss_scale, is_used=True)

    def lower_after(self, loss: float, grad_norm: float) -> bool:
        """Whether to try again. No scale mends a loss that has itself overflowed."""
        overflowed = math.isfinite(loss) and not math.isfinite(grad_norm)
        if retries := self.is_used and overflowed and self.value > _LOWEST:
            self.value, self.steady_steps = self.value / 2, 0
        return retries

    def record(self, progress: Progress) -> None:
        """After a step that changed the weights."""
        if self.is_used:
            doublings, progress.steps_at_loss_scale = divmod(
                self.steady_steps + 1, _STEPS_TO_DOUBLE
            )
            progress.loss_scale = self.value * 2**doublings
