"""The training loop."""

import math
import resource
import signal
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, field

import torch
import torch.distributed as dist

from checkpoint.adapter_files import run_record
from checkpoint.agreement import from_every_rank
from checkpoint.resumable import CheckpointStore
from tiletune.batching.loader import COUNTS, Share
from tiletune.errors import UserError
from tiletune.training import step as arithmetic
from tiletune.training.building import ShardedModel
from tiletune.training.datasets import Split
from tiletune.training.export import adapter_origin, export_best
from tiletune.training.metrics import Metrics, MetricsLog
from tiletune.training.optimizer import build_optimizer, learning_rate, optimizer_state
from tiletune.training.run import Run
from tiletune.training.seeds import derived_seed
from tiletune.training.stop_request import StopRequest, catch_stop_signals
from tiletune.training.validation import mean_loss
from tiletune.training.watchdog import Watchdog


@dataclass
class Progress:
    """With the weights and the optimizer, all the state of a run. The rest follows from `step`."""

    step: int = 0
    skipped_in_a_row: int = 0
    best_loss: float | None = None
    validations_since_best: int = 0
    counts: dict[str, int] = field(default_factory=lambda: dict.fromkeys(COUNTS, 0))


class Trainer:
    def __init__(self, run: Run, model: ShardedModel) -> None:
        self.run, self.model = run, model
        self.config, self.world, self.display = run.config, run.world, run.display
        self.optimizer = build_optimizer(model.trainable, run.config.optimizer)
        self.progress = Progress()
        self._saved_step = 0
        self._log: MetricsLog | None = None
        self._watchdog = Watchdog(run.config.mesh.timeout, run.world.rank)
        self._store = CheckpointStore(
            run.folder.path / "checkpoints",
            run.config.checkpoint.keep,
            run.target,
            run.start.source.dtypes,
            run.display.say,
        )
        kept = (*run.lora.factors, *run.lora.whole) if run.lora else model.weights
        self._kept_weights = {name: model.weights[name] for name in kept}

    def has_every_weight_saved(self) -> bool:
        return self._store.latest() is not None and not self.run.lora

    def resume(self) -> None:
        """Restore the newest whole checkpoint, if there is one."""
        state = optimizer_state(self.optimizer, self.model.trainable)
        restored = self._store.restore(self._kept_weights, state)
        if restored is None:
            return
        if restored.step > self.run.data.steps:
            raise UserError(
                f"{self.run.folder.path} has reached step {restored.step}, and this run would "
                f"end at {self.run.data.steps}. Raise train.steps, or choose another output_dir."
            )
        self.progress = Progress(**restored.progress["trainer"])
        self._saved_step = restored.step
        self.display.say(f"Resumed from step {restored.step}.")

    def train(self) -> None:
        steps, progress = self.run.data.steps, self.progress
        with ExitStack() as stack:
            stop = stack.enter_context(catch_stop_signals())
            if self.world.rank == 0:
                log = MetricsLog(self.run.folder, self.config, progress.step)
                self._log = stack.enter_context(closing(log))
            shares = self._shares(self.run.data.training, range(progress.step + 1, steps + 1))
            advance = stack.enter_context(self.display.bar("step", steps, progress.step))
            dist.all_reduce(torch.zeros(1))  # no clock runs until the slowest rank has loaded
            while progress.step < steps and not self._out_of_patience():
                metrics = self._take_step(shares, stop)
                bad_rows = None
                if self._is_due(self.config.validation.every) and self.run.data.validation:
                    metrics["val_loss"], bad_rows = self._validate(self.run.data.validation)
                if self._log:
                    self._log.write(progress.step, metrics)
                if bad_rows is not None:
                    self._report_bad_rows(bad_rows)
                advance(progress.step, _status(metrics))
                if metrics["skipped"]:
                    self._check_divergence()
                if self._is_due(self.config.checkpoint.every):
                    self._save()
            if self._out_of_patience():
                self.display.say(f"Validation loss stopped improving. Ended at {progress.step}.")
                if self.config.checkpoint.every:
                    self._save()
            self._store.wait()

    def close(self) -> None:
        self._watchdog.close()
        self._store.close()

    def _take_step(self, shares: Iterator[Share], stop: StopRequest) -> Metrics:
        began, step = time.perf_counter(), self.progress.step + 1
        with self._watchdog.stage(step, "loading data"):
            share = next(shares)
        counts = self._agree(step, share, stop)
        rate = learning_rate(self.config.optimizer, step, self.run.data.steps)
        loss = grad_norm = math.nan
        tokens = counts["supervised_tokens"]
        if tokens:
            # The ranks of a TP group must drop the same activations.
            seed = derived_seed(self.config.train.seed, step, self.world.data_rank)
            torch.manual_seed(seed)
            with self._watchdog.stage(step, "forward and backward"):
                mean = arithmetic.accumulate_gradients(
                    self.model, share.micro_batches, tokens, self.world, self._watchdog.extend
                )
            with self._watchdog.stage(step, "clipping and update"):
                norm = arithmetic.clip_gradients(self.model, self.config.optimizer.max_grad_norm)
                loss, grad_norm = float(mean), float(norm)  # the step's one wait for the device
                if math.isfinite(loss + grad_norm):
                    arithmetic.update_weights(self.optimizer, rate)
                self.optimizer.zero_grad()
        skipped = tokens > 0 and not math.isfinite(loss + grad_norm)
        self.progress.step = step
        self.progress.skipped_in_a_row = self.progress.skipped_in_a_row + 1 if skipped else 0
        for name, count in counts.items():
            self.progress.counts[name] += count
        seconds = time.perf_counter() - began
        return {
            "loss": loss,
            "grad_norm": grad_norm,
            "lr": rate,
            "skipped": skipped,
            **counts,
            "seconds": seconds,
            "samples_per_second": counts["samples"] / seconds,
            "peak_memory_bytes": _peak_memory(self.world.device),
        }

    def _agree(self, step: int, share: Share, stop: StopRequest) -> dict[str, int]:
        """One reduction on the CPU gives the step's totals, and any reason not to take it."""
        flags = [stop.signal_number, self._store.failed()]
        local = torch.tensor([*(share.counts[name] for name in COUNTS), *flags]).double()
        with self._watchdog.stage(step, "waiting for the other ranks"):
            *totals, stopping, save_failed = self.world.sum_over_data(local).tolist()
        counts = dict(zip(COUNTS, map(math.ceil, totals), strict=True))
        if save_failed:
            self._store.wait()
        if stopping:
            self._save_and_wait()
            self.display.say(f"Stopped after step {step - 1}. The same command resumes.")
            raise SystemExit(128 + (stop.signal_number or signal.SIGTERM))
        if counts["bad_rows"]:
            self._report_bad_rows(share.problems)
        return counts

    def _report_bad_rows(self, local: list[str]) -> None:
        problems = sorted({problem for found in from_every_rank(local) for problem in found})
        if problems and self.config.data.bad_rows == "stop":
            self._save_and_wait()
            raise UserError(
                "\n".join(problems) + f"\nThe run is saved up to step {self._saved_step}. "
                "Add data.bad_rows=skip to the same command to go on without such rows."
            )
        for problem in problems:
            self.display.say(f"Skipped {problem}")

    def _check_divergence(self) -> None:
        progress = self.progress
        self.display.say(f"Step {progress.step} has a non-finite loss or gradient. Skipped it.")
        if progress.skipped_in_a_row >= self.config.train.max_skipped_steps:
            self._save_and_wait()
            raise UserError(
                f"{progress.skipped_in_a_row} steps in a row had a non-finite loss or gradient, "
                "and none of them changed the weights. Lower optimizer.lr, try "
                "train.precision=fp32, or check the checkpoint for NaN."
            )

    def _validate(self, split: Split) -> tuple[float, list[str]]:
        progress = self.progress
        with self._watchdog.stage(progress.step, "validation"):
            shares = self._shares(split, range(1, split.order.steps_per_epoch + 1))
            loss, problems = mean_loss(self.model, shares, self.world, self._watchdog.extend)
        progress.validations_since_best += 1
        if loss < (math.inf if progress.best_loss is None else progress.best_loss):
            progress.best_loss, progress.validations_since_best = loss, 0
            if self.config.validation.keep_best:
                export_best(self.run, self.model)
        self.display.say(f"Step {progress.step}: validation loss {loss:.4f}")
        return loss, problems

    def _out_of_patience(self) -> bool:
        patience = self.config.validation.patience
        return patience is not None and self.progress.validations_since_best >= patience

    def _is_due(self, every: int) -> bool:
        step = self.progress.step
        return every > 0 and (step % every == 0 or step == self.run.data.steps)

    def _shares(self, split: Split, steps: range) -> Iterator[Share]:
        shares = split.shares(self.run.target.spec, self.config.train.micro_batch_size, self.world)
        return shares.prefetch(steps, self.config.data.workers, self.world.device)

    def _save(self) -> None:
        if self.progress.step == self._saved_step:
            return
        if self._log:
            self._log.sync()
        record = {
            "trainer": asdict(self.progress),
            "record": self.run.folder.record(self.run.identity),
            "lora": self.run.lora and run_record(adapter_origin(self.run), self.run.lora.layers),
        }
        self._store.save(
            self.progress.step,
            self._kept_weights,
            optimizer_state(self.optimizer, self.model.trainable),
            record,
            frozen=self._kept_weights.keys() - self.model.trainable.keys(),
        )
        self._saved_step = self.progress.step

    def _save_and_wait(self) -> None:
        self._save()
        self._store.wait()


def _peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def _status(metrics: Metrics) -> str:
    memory = (metrics["peak_memory_bytes"] or 0) / 2**30
    return (
        f"loss {metrics['loss']:.4f}  {metrics['samples_per_second']:.3g} samples/s  "
        f"{memory:.1f} GiB"
    )
