"""The training loop."""

import math
import resource
import time
from contextlib import ExitStack

import torch

from checkpoint.ranks.pulse import begin
from tiletune.batching.loader import Share
from tiletune.errors import UserError
from tiletune.training import step as arithmetic
from tiletune.training.building import ShardedModel
from tiletune.training.datasets import Split
from tiletune.training.export import export_best
from tiletune.training.feed import Batches, Feed
from tiletune.training.loss_scale import LossScale
from tiletune.training.metrics import Metrics, MetricsLog, finite_or_none
from tiletune.training.objectives.loss import Loss
from tiletune.training.objectives.objective import Objective
from tiletune.training.optimizer import build_optimizer, rate_fraction
from tiletune.training.run import Run
from tiletune.training.saving import Saver
from tiletune.training.seeds import derived_seed
from tiletune.training.validation import mean_figures
from tiletune.training.validation_replies import reply_scores

_REPLIES_AT_ONCE = 4  # with `auto`


class Trainer:
    """It raises to stop. Whoever runs it under `rescued_by(saver)` gets the state saved."""

    def __init__(self, run: Run, model: ShardedModel) -> None:
        self.run, self.model = run, model
        self.config, self.world, self.display = run.config, run.world, run.display
        self.optimizer = build_optimizer(model.trainable, run.target.spec, run.config.optimizer)
        self.saver = Saver(run, model, self.optimizer)
        self.progress = self.saver.progress
        self.feed = Feed(run, model, self.saver)

    def train(self, objective: Objective, log: MetricsLog | None) -> None:
        progress, steps, validation = self.progress, self.run.data.steps, self.run.data.validation
        patience, loss = self.config.validation.patience, objective.loss_on(self.run.data.training)
        self._stop_if_diverged()
        with ExitStack() as stack:
            batches = self.feed.batches(self.run.data.training, range(progress.step + 1, steps + 1))
            stack.callback(batches.close)
            advance = stack.enter_context(self.display.bar("step", steps, progress.step))
            while progress.unlogged or (
                progress.step < steps and not progress.is_out_of_patience(patience)
            ):
                metrics = progress.unlogged or self._take_step(batches, loss)
                due = self._is_due(self.config.validation.every)
                if validation and due and "val_loss" not in metrics:
                    self._validate(validation, objective.loss_on(validation), metrics)
                if log:
                    log.write(progress.step, metrics)
                with self.saver.changing():
                    progress.unlogged = None
                advance(progress.step, _status(self.run, progress.step, metrics))
                self._stop_if_diverged()
                if self._is_due(self.config.checkpoint.every):
                    self.saver.save()
            if progress.is_out_of_patience(patience):
                metric = self.config.validation.metric
                self.display.say(f"Validation {metric} stopped improving at step {progress.step}.")
                if self.config.checkpoint.every:
                    self.saver.save()
            self.saver.wait()

    def close(self) -> None:
        self.saver.close()

    def _take_step(self, batches: Batches, loss: Loss) -> Metrics:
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
            self.display.say(f"Step {progress.step} has a non-finite loss or gradient. Skipped it.")

    def _stop_if_diverged(self) -> None:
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

    def _validate(self, split: Split, loss: Loss, metrics: Metrics) -> None:
        progress = self.progress
        steps = range(1, split.order.steps_per_epoch + 1)
        shares = (share for share, _ in self.feed.batches(split, steps, f"step {progress.step}"))
        metric = self.config.validation.metric
        scores = mean_figures(self.model, loss, shares, self.world, progress.step)
        if metric not in scores:
            size = self.config.train.micro_batch_size
            size = size if isinstance(size, int) else _REPLIES_AT_ONCE
            scores |= reply_scores(self.model, split, size, self.world, self.feed.stop_if_asked)
        logged = {f"val_{name}": finite_or_none(score) for name, score in scores.items()}
        cost = scores[metric] if metric == "loss" else -scores[metric]
        best = progress.best_loss if metric == progress.best_metric else None
        is_best = cost < (math.inf if best is None else best)
        if is_best and self.config.validation.keep_best:
            # First, so that a resume does it again if it fails.
            export_best(self.run, self.model, {"step": progress.step, **metrics, **logged})
        with self.saver.changing():
            metrics |= logged
            progress.validations_since_best += 1
            if is_best:
                progress.best_metric, progress.best_loss = metric, cost
                progress.validations_since_best = 0
        figures = ", ".join(f"{name} {score:.4f}" for name, score in scores.items())
        self.display.say(f"Step {progress.step}: validation {figures}")

    def _is_due(self, every: int) -> bool:
        step = self.progress.step
        return every > 0 and (step % every == 0 or step == self.run.data.steps)


def _peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def _status(run: Run, step: int, metrics: Metrics) -> str:
    """The most useful first, since a narrow terminal drops the end."""
    per_epoch = run.data.training.order.steps_per_epoch
    epoch = f"{-(-step // per_epoch)}/{-(-run.data.steps // per_epoch)}"
    loss = "none" if metrics["loss"] is None else f"{metrics['loss']:.4f}"
    memory = (metrics["peak_memory_bytes"] or 0) / 2**30
    speed = f"{metrics['samples_per_second']:.3g} samples/s"
    accuracy = "" if metrics.get("accuracy") is None else f"  accuracy {metrics['accuracy']:.0%}"
    return (
        f"epoch {epoch}  loss {loss}{accuracy}  lr {metrics['lr']:.1e}  {speed}  {memory:.1f} GiB"
    )
