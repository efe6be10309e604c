"""The training loop."""

import math
import resource
import time
from collections.abc import Generator
from contextlib import ExitStack

import torch

from checkpoint.ranks.agreement import from_every_rank
from checkpoint.ranks.pulse import begin
from tiletune.batching.loader import Share
from tiletune.errors import UserError
from tiletune.training import step as arithmetic
from tiletune.training.building import ShardedModel
from tiletune.training.capacity import micro_batch_limit
from tiletune.training.datasets import Split
from tiletune.training.export import export_best
from tiletune.training.loss_scale import LossScale
from tiletune.training.metrics import Metrics, MetricsLog, finite_or_none
from tiletune.training.optimizer import build_optimizer, rate_fraction
from tiletune.training.roll_call import call_roll
from tiletune.training.run import Run
from tiletune.training.saving import Saver
from tiletune.training.seeds import derived_seed
from tiletune.training.stop_request import stop_for
from tiletune.training.validation import mean_loss
from tiletune.training.validation_replies import reply_scores

# This rank's share of each batch, with the whole batch's counts.
Batches = Generator[tuple[Share, dict[str, int]], None, None]
_REPLIES_AT_ONCE = 4  # with `auto`


class Trainer:
    """It raises to stop. Whoever runs it under `rescued_by(saver)` gets the state saved."""

    def __init__(self, run: Run, model: ShardedModel) -> None:
        self.run, self.model = run, model
        self.config, self.world, self.display = run.config, run.world, run.display
        self.optimizer = build_optimizer(model.trainable, run.target.spec, run.config.optimizer)
        self.saver = Saver(run, model, self.optimizer)
        self.progress = self.saver.progress
        self.micro_batch_limit = micro_batch_limit(
            run.config, model, run.world, run.lora, run.rounded
        )

    def train(self, log: MetricsLog | None) -> None:
        progress, steps, validation = self.progress, self.run.data.steps, self.run.data.validation
        patience = self.config.validation.patience
        self._stop_if_diverged()
        with ExitStack() as stack:
            batches = self._batches(self.run.data.training, range(progress.step + 1, steps + 1))
            stack.callback(batches.close)
            advance = stack.enter_context(self.display.bar("step", steps, progress.step))
            while progress.unlogged or (
                progress.step < steps and not progress.is_out_of_patience(patience)
            ):
                metrics = progress.unlogged or self._take_step(batches)
                due = self._is_due(self.config.validation.every)
                if validation and due and "val_loss" not in metrics:
                    self._validate(validation, metrics)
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

    def _take_step(self, batches: Batches) -> Metrics:
        began, step = time.perf_counter(), self.progress.step + 1
        share, counts = next(batches)
        fraction = rate_fraction(self.config.optimizer, step, self.run.data.steps)
        loss = grad_norm = math.nan
        scale = LossScale.of(self.progress, self.model.compute_dtype)
        if tokens := counts["supervised_tokens"]:
            while scale.lower_after(*(found := self._gradients(step, share, tokens, scale.value))):
                self.optimizer.zero_grad()
            loss, grad_norm = found
        finite = math.isfinite(loss + grad_norm)
        with self.saver.changing():
            if finite:
                arithmetic.update_weights(self.optimizer, fraction)
                scale.record(self.progress)
            self.optimizer.zero_grad()
            skipped = tokens > 0 and not finite
            self._count_step(skipped)
            seconds = time.perf_counter() - began
            self.progress.unlogged = {
                "loss": finite_or_none(loss),
                "grad_norm": finite_or_none(grad_norm),
                "lr": self.config.optimizer.lr * fraction,
                "skipped": skipped,
                **({"loss_scale": scale.value} if scale.is_used else {}),
                **counts,
                "seconds": seconds,
                "samples_per_second": counts["samples"] / seconds,
                "peak_memory_bytes": _peak_memory(self.world.device),
            }
            return self.progress.unlogged

    def _gradients(self, step: int, share: Share, tokens: int, scale: float) -> tuple[float, float]:
        """Leaves them clipped, and returns the loss and their norm."""
        # The ranks of a TP group must drop the same activations.
        torch.manual_seed(derived_seed(self.config.train.seed, step, self.world.data_rank))
        begin(f"step {step}, forward and backward")
        mean = arithmetic.accumulate_gradients(
            self.model, share.micro_batches, tokens, self.world, scale
        )
        begin(f"step {step}, clipping and update")
        norm = arithmetic.clip_gradients(self.model, self.config.optimizer.max_grad_norm)
        return float(mean), float(norm)  # the step's one wait for the device

    def _count_step(self, skipped: bool) -> None:
        progress = self.progress
        progress.step += 1
        progress.skipped_in_a_row = progress.skipped_in_a_row + 1 if skipped else 0
        diverged = progress.skipped_in_a_row >= self.config.train.max_skipped_steps
        progress.diverged_with = self._stability_settings() if diverged else None
        if skipped:
            self.display.say(f"Step {progress.step} has a non-finite loss or gradient. Skipped it.")

    def _batches(self, split: Split, indices: range) -> Batches:
        """Every reason to stop is found here, between batches, by all ranks at once."""
        shares = split.shares(self.run.target.spec, self.micro_batch_limit, self.world)
        workers, offload = self.config.data.workers, self.config.mesh.cpu_offload
        loaded = shares.prefetch(indices, workers, self.world.device, fork=not offload)
        for _ in indices:
            step = self.progress.step + (self.progress.unlogged is None)
            begin(f"step {step}, loading data")
            share = next(loaded)
            roll = call_roll(share, self.run.stop.signal_number, self.saver.failed(), self.world)
            if roll.save_failed:
                self.saver.wait()
            stop_for(roll.stop_signal)
            if roll.counts["bad_rows"] or not roll.same_batch:
                self._report_bad_rows(share.problems, roll.same_batch)
            yield share, roll.counts

    def _report_bad_rows(self, local: list[str], same_batch: bool) -> None:
        problems = sorted({problem for found in from_every_rank(local) for problem in found})
        if not same_batch:
            remedy = "Ranks read different data. Check the file system, then run the same command."
            raise UserError("\n".join([*problems, remedy]))
        if self.config.data.bad_rows == "stop":
            remedy = "Leave the file as it is, and add data.bad_rows=skip to go on without it."
            raise UserError("\n".join([*problems, remedy]))
        for problem in problems:
            self.display.say(f"Skipped {problem}")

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

    def _validate(self, split: Split, metrics: Metrics) -> None:
        progress = self.progress
        batches = self._batches(split, range(1, split.order.steps_per_epoch + 1))
        loss = mean_loss(self.model, (share for share, _ in batches), self.world, progress.step)
        scores, metric = {"loss": loss}, self.config.validation.metric
        if metric != "loss":
            size = self.config.train.micro_batch_size
            size = size if isinstance(size, int) else _REPLIES_AT_ONCE
            scores |= reply_scores(self.model, split, size, self.world, self._stop_if_asked)
        logged = {f"val_{name}": finite_or_none(score) for name, score in scores.items()}
        cost = loss if metric == "loss" else -scores[metric]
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

    def _stop_if_asked(self) -> None:
        stop_for(max(from_every_rank(self.run.stop.signal_number)))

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
    return f"epoch {epoch}  loss {loss}  lr {metrics['lr']:.1e}  {speed}  {memory:.1f} GiB"
