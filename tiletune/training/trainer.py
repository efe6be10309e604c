"""The training loop."""

import math
import resource
import time
from collections.abc import Generator
from contextlib import ExitStack, closing
from typing import NoReturn

import torch
import torch.distributed as dist

from checkpoint.ranks.agreement import from_every_rank
from tiletune.batching.loader import Share
from tiletune.errors import UserError
from tiletune.training import step as arithmetic
from tiletune.training.building import ShardedModel
from tiletune.training.datasets import Split
from tiletune.training.export import export_best
from tiletune.training.metrics import Metrics, MetricsLog, finite_or_none
from tiletune.training.optimizer import build_optimizer, rate_fraction
from tiletune.training.roll_call import call_roll
from tiletune.training.run import Run
from tiletune.training.saving import Progress, Saver
from tiletune.training.seeds import derived_seed
from tiletune.training.stop_request import StopRequest, catch_stop_signals
from tiletune.training.validation import mean_loss
from tiletune.training.watchdog import Watchdog

# This rank's share of each batch, with the whole batch's counts.
Batches = Generator[tuple[Share, dict[str, int]], None, None]


class Trainer:
    def __init__(self, run: Run, model: ShardedModel) -> None:
        self.run, self.model = run, model
        self.config, self.world, self.display = run.config, run.world, run.display
        self.optimizer = build_optimizer(model.trainable, run.target.spec, run.config.optimizer)
        self.saver = Saver(run, model, self.optimizer)
        self.progress = Progress()
        self._log: MetricsLog | None = None
        self._stop = StopRequest()
        self._watchdog = Watchdog(run.config.mesh.timeout, run.world.rank)

    def train(self) -> None:
        """From the newest whole checkpoint, if there is one."""
        progress = self.progress = self.saver.restore()
        steps = self.run.data.steps
        self._stop_if_diverged()
        with ExitStack() as stack:
            stack.enter_context(catch_stop_signals(self._stop))
            if self.world.rank == 0:
                logged = progress.step - (progress.unlogged is not None)
                log = MetricsLog(self.run.folder, self.config, logged)
                self._log = stack.enter_context(closing(log))
            batches = self._batches(self.run.data.training, range(progress.step + 1, steps + 1))
            stack.callback(batches.close)
            advance = stack.enter_context(self.display.bar("step", steps, progress.step))
            dist.all_reduce(torch.zeros(1))  # no clock runs until the slowest rank has loaded
            while progress.unlogged or (progress.step < steps and not self._out_of_patience()):
                metrics = progress.unlogged = progress.unlogged or self._take_step(batches)
                if self._is_due(self.config.validation.every) and self.run.data.validation:
                    metrics["val_loss"] = self._validate(self.run.data.validation)
                if self._log:
                    self._log.write(progress.step, metrics)
                progress.unlogged = None
                advance(progress.step, _status(metrics))
                self._stop_if_diverged()
                if self._is_due(self.config.checkpoint.every):
                    self._save()
            if self._out_of_patience():
                self.display.say(f"Validation loss stopped improving at step {progress.step}.")
                if self.config.checkpoint.every:
                    self._save()
            self.saver.wait()

    def close(self) -> None:
        self._watchdog.close()
        self.saver.close()

    def _take_step(self, batches: Batches) -> Metrics:
        began, step = time.perf_counter(), self.progress.step + 1
        share, counts = next(batches)
        fraction = rate_fraction(self.config.optimizer, step, self.run.data.steps)
        loss = grad_norm = math.nan
        if tokens := counts["supervised_tokens"]:
            # The ranks of a TP group must drop the same activations.
            torch.manual_seed(derived_seed(self.config.train.seed, step, self.world.data_rank))
            with self._watchdog.stage(step, "forward and backward"):
                mean = arithmetic.accumulate_gradients(
                    self.model, share.micro_batches, tokens, self.world, self._watchdog.extend
                )
            with self._watchdog.stage(step, "clipping and update"):
                norm = arithmetic.clip_gradients(self.model, self.config.optimizer.max_grad_norm)
                loss, grad_norm = float(mean), float(norm)  # the step's one wait for the device
                if math.isfinite(loss + grad_norm):
                    arithmetic.update_weights(self.optimizer, fraction)
                self.optimizer.zero_grad()
        skipped = tokens > 0 and not math.isfinite(loss + grad_norm)
        self._count_step(skipped)
        seconds = time.perf_counter() - began
        return {
            "loss": finite_or_none(loss),
            "grad_norm": finite_or_none(grad_norm),
            "lr": self.config.optimizer.lr * fraction,
            "skipped": skipped,
            **counts,
            "seconds": seconds,
            "samples_per_second": counts["samples"] / seconds,
            "peak_memory_bytes": _peak_memory(self.world.device),
        }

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
        shares = split.shares(self.run.target.spec, self.config.train.micro_batch_size, self.world)
        workers, offload = self.config.data.workers, self.config.mesh.cpu_offload
        loaded = shares.prefetch(indices, workers, self.world.device, fork=not offload)
        for _ in indices:
            step = self.progress.step + (self.progress.unlogged is None)
            with self._watchdog.stage(step, "loading data"):
                share = next(loaded)
            with self._watchdog.stage(step, "waiting for the other ranks"):
                roll = call_roll(share, self._stop.signal_number, self.saver.failed(), self.world)
            if roll.save_failed:
                self.saver.wait()
            if roll.stop_signal:
                self._save()
                self.saver.wait()
                self.display.say(
                    f"Stopped after step {self.progress.step}. The same command resumes."
                )
                raise SystemExit(128 + roll.stop_signal)
            if roll.counts["bad_rows"] or not roll.same_batch:
                self._report_bad_rows(share.problems, roll.same_batch)
            yield share, roll.counts

    def _report_bad_rows(self, local: list[str], same_batch: bool) -> None:
        problems = sorted({problem for found in from_every_rank(local) for problem in found})
        if not same_batch:
            remedy = "Ranks read different data. Check the file system, then run the same command."
            self._save_and_fail("\n".join([*problems, remedy]))
        if self.config.data.bad_rows == "stop":
            remedy = "Leave the file as it is, and add data.bad_rows=skip to go on without it."
            self._save_and_fail("\n".join([*problems, remedy]))
        for problem in problems:
            self.display.say(f"Skipped {problem}")

    def _stop_if_diverged(self) -> None:
        if self.progress.diverged_with == self._stability_settings():
            self._save_and_fail(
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

    def _validate(self, split: Split) -> float | None:
        progress = self.progress
        batches = self._batches(split, range(1, split.order.steps_per_epoch + 1))
        shares = (share for share, _ in batches)
        loss = mean_loss(self.model, shares, self.world, self._watchdog, progress.step)
        progress.validations_since_best += 1
        if loss < (math.inf if progress.best_loss is None else progress.best_loss):
            progress.best_loss, progress.validations_since_best = loss, 0
            if self.config.validation.keep_best:
                export_best(self.run, self.model)
        self.display.say(f"Step {progress.step}: validation loss {loss:.4f}")
        return finite_or_none(loss)

    def _out_of_patience(self) -> bool:
        patience = self.config.validation.patience
        return patience is not None and self.progress.validations_since_best >= patience

    def _is_due(self, every: int) -> bool:
        step = self.progress.step
        return every > 0 and (step % every == 0 or step == self.run.data.steps)

    def _save(self) -> None:
        if self._log:
            self._log.sync()
        self.saver.save(self.progress)

    def _save_and_fail(self, message: str) -> NoReturn:
        self._save()
        self.saver.wait()
        raise UserError(f"{message} The run is saved up to step {self.progress.step}.")


def _peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def _status(metrics: Metrics) -> str:
    loss = "none" if metrics["loss"] is None else f"{metrics['loss']:.4f}"
    memory = (metrics["peak_memory_bytes"] or 0) / 2**30
    return f"loss {loss}  {metrics['samples_per_second']:.3g} samples/s  {memory:.1f} GiB"
