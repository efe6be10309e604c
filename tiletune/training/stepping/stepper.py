"""One step of a run: from a batch to updated weights, or to a skip."""

import math
import resource
import time

import torch

from checkpoint.ranks.pulse import begin
from tiletune.assembly.building import ShardedModel
from tiletune.assembly.seeds import derived_seed
from tiletune.batching.loader import Share
from tiletune.errors import UserError
from tiletune.training.objectives.loss import Loss
from tiletune.training.outputs.metrics import Metrics, finite_or_none
from tiletune.training.resuming.saver import Saver
from tiletune.training.run import Run
from tiletune.training.stepping import arithmetic
from tiletune.training.stepping.feed import Batches
from tiletune.training.stepping.loss_scale import LossScale
from tiletune.training.stepping.optimizer import rate_fraction


class Stepper:
    def __init__(
        self, run: Run, model: ShardedModel, optimizer: torch.optim.Optimizer, saver: Saver
    ) -> None:
        self.run, self.model, self.optimizer, self.saver = run, model, optimizer, saver
        self.config, self.world, self.progress = run.config, run.world, saver.progress

    def take(self, batches: Batches, loss: Loss) -> Metrics:
        began, step = time.perf_counter(), self.progress.step + 1
        share, counts = next(batches)
        fraction = rate_fraction(self.config.optimizer, step, self.run.data.steps)
        figures = dict.fromkeys((*loss.figures, "grad_norm"), math.nan)
        scale = LossScale.of(self.progress, self.model.compute_dtype)
        while count := counts[loss.count]:
            figures = self._gradients(step, share, loss, count, scale.value)
            if not scale.lower_after(figures["loss"], figures["grad_norm"]):
                break
            self.optimizer.zero_grad()
        finite = math.isfinite(figures["loss"] + figures["grad_norm"])
        with self.saver.changing():
            if finite:
                arithmetic.update_weights(self.optimizer, fraction)
                scale.record(self.progress)
            self.optimizer.zero_grad()
            skipped = count > 0 and not finite
            self._count_step(skipped)
            seconds = time.perf_counter() - began
            self.progress.unlogged = {
                **{name: finite_or_none(figure) for name, figure in figures.items()},
                "lr": self.config.optimizer.lr * fraction,
                "skipped": skipped,
                **({"loss_scale": scale.value} if scale.is_used else {}),
                **counts,
                "seconds": seconds,
                "samples_per_second": counts["samples"] / seconds,
                "peak_memory_bytes": _peak_memory(self.world.device),
            }
            return self.progress.unlogged

    def _gradients(
        self, step: int, share: Share, loss: Loss, count: int, scale: float
    ) -> dict[str, float]:
        """Leaves them clipped, and returns the loss's figures and their norm."""
        # The ranks of a TP group must drop the same activations.
        torch.manual_seed(derived_seed(self.config.train.seed, step, self.world.data_rank))
        begin(f"step {step}, forward and backward")
        means = arithmetic.accumulate_gradients(
            self.model, share.micro_batches, count, self.world, scale, loss
        )
        begin(f"step {step}, clipping and update")
        norm = arithmetic.clip_gradients(self.model, self.config.optimizer.max_grad_norm)
        figures = dict(zip(loss.figures, means.tolist(), strict=True))  # the step's one wait
        return figures | {"grad_norm": float(norm)}

    def _count_step(self, skipped: bool) -> None:
        progress = self.progress
        progress.step += 1
        progress.skipped_in_a_row = progress.skipped_in_a_row + 1 if skipped else 0
        diverged = progress.skipped_in_a_row >= self.config.train.max_skipped_steps
        progress.diverged_with = self._stability_settings() if diverged else None
        if skipped:
            self.run.display.say(
                f"Step {progress.step} has a non-finite loss or gradient. Skipped it."
            )

    def stop_if_diverged(self) -> None:
        if self.progress.diverged_with == self._stability_settings():
            raise UserError(
                f"{self.progress.skipped_in_a_row} steps in a row had a non-finite loss or "
                "gradient, and none of them changed the weights. Lower optimizer.lr, try "
                "train.precision=fp32, or raise train.max_skipped_steps."
            )

    def _stability_settings(self) -> str:
        train, optimizer = self.config.train, vars(self.config.optimizer)
        by_part = [f"{k}={v}" for k, v in optimizer.items() if k.endswith("_lr") and v is not None]
        return " ".join(
            [f"{optimizer['lr']} {train.precision} {train.max_skipped_steps}", *by_part]
        )


def _peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
