"""One step of a run, with its retries: after an fp16 overflow, and after memory runs out."""

import math
import resource
import time
from dataclasses import dataclass

import torch

from tiletune.autotune.device import release_cached_memory
from tiletune.builder.lora import derived_seed
from tiletune.builder.model import ShardedModel
from tiletune.data.batching.micro_batches import RankBatch
from tiletune.display import Display
from tiletune.distributed.failures import out_of_memory, out_of_memory_line
from tiletune.distributed.heartbeat import set_stage
from tiletune.errors import UserError
from tiletune.inference.inputs import record_images
from tiletune.training import train_step
from tiletune.training.dataloader import AGAIN, Batches
from tiletune.training.objectives.loss import Loss
from tiletune.training.optimizer import lr_factor
from tiletune.training.outputs.metrics import Metrics, finite_or_none
from tiletune.training.resume.checkpointer import Checkpointer
from tiletune.training.resume.state import Progress
from tiletune.training.run import Run
from tiletune.training.step_graphs import StepGraphs

# The initial scale and the growth interval of torch's GradScaler.
_INITIAL_SCALE, _STEPS_TO_DOUBLE = 2.0**16, 2000
_MIN_SCALE = 2.0**-8


@dataclass
class LossScale:
    """fp16 loss scaling. Unlike GradScaler, it retries a step that overflows, losing no batch."""

    value: float
    steady_steps: int
    is_used: bool

    @classmethod
    def of(cls, progress: Progress, dtype: torch.dtype) -> "LossScale":
        if dtype != torch.float16:
            return cls(1.0, 0, is_used=False)
        return cls(
            progress.loss_scale or _INITIAL_SCALE, progress.steps_at_loss_scale, is_used=True
        )

    def lower_after(self, loss: float, grad_norm: float) -> bool:
        """Halves the scale if gradients overflowed but the loss did not. True means retry."""
        overflowed = math.isfinite(loss) and not math.isfinite(grad_norm)
        if retries := self.is_used and overflowed and self.value > _MIN_SCALE:
            self.value, self.steady_steps = self.value / 2, 0
        return retries

    def record(self, progress: Progress) -> None:
        """Call it after a step that updated the weights."""
        if self.is_used:
            doublings, steps = divmod(self.steady_steps + 1, _STEPS_TO_DOUBLE)
            progress.loss_scale, progress.steps_at_loss_scale = self.value * 2**doublings, steps


class StepRunner:
    def __init__(
        self,
        run: Run,
        model: ShardedModel,
        optimizer: torch.optim.Optimizer,
        checkpointer: Checkpointer,
    ) -> None:
        self.run, self.model = run, model
        self.optimizer, self.checkpointer = optimizer, checkpointer
        self.config, self.world, self.progress = run.config, run.world, checkpointer.progress
        self._graphs = StepGraphs(model, run.world.device, self._say) if model.gradients else None

    def take(self, batches: Batches, loss: Loss) -> Metrics:
        began, step = time.perf_counter(), self.progress.step + 1
        fraction = lr_factor(self.config.optimizer, step, self.run.data.steps)
        scale = LossScale.of(self.progress, self.model.compute_dtype)
        rank_batch, counts = next(batches)
        while (figures := self._attempt(step, rank_batch, loss, counts[loss.count], scale)) is None:
            self._go_leaner(step)
            rank_batch, counts = batches.send(AGAIN)
        if self.world.rank == 0 and step <= self.run.data.training.order.steps_per_epoch:
            record_images(self.run.folder.path, rank_batch.image_contents)
        finite = math.isfinite(figures["loss"] + figures["grad_norm"])
        with self.checkpointer.changing():
            if finite:
                train_step.update_weights(self.optimizer, fraction)
                scale.record(self.progress)
            self.optimizer.zero_grad()
            skipped = counts[loss.count] > 0 and not finite
            self._count_step(skipped)
            self.progress.idle_steps += not (finite and figures["grad_norm"])
            self.progress.memory_budget = self.run.tuner.budget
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

    def release_graphs(self) -> None:
        if self._graphs:
            self._graphs.release()

    def _attempt(
        self, step: int, rank_batch: RankBatch, loss: Loss, count: int, scale: LossScale
    ) -> dict[str, float] | None:
        """The step's metrics. None if memory ran out and the tuner found a leaner step config."""
        figures = dict.fromkeys((*loss.figures, "grad_norm"), math.nan)
        try:
            while count:
                figures = self._gradients(step, rank_batch, loss, count, scale.value)
                if not scale.lower_after(figures["loss"], figures["grad_norm"]):
                    break
                self.optimizer.zero_grad()
        except (RuntimeError, MemoryError) as error:
            if not (line := out_of_memory_line(error)):
                raise
            tuner, failed = self.run.tuner, rank_batch.micro_batches
            # Only a single rank can retry: others would be left waiting in a collective.
            if self.world.size > 1 or not self.model.can_restart or not tuner.go_leaner(failed):
                raise out_of_memory(line, tuner.remedy(failed)) from error
            return None
        return figures

    def _go_leaner(self, step: int) -> None:
        """Runs after the `except` block, whose traceback holds the failed pass's activations."""
        tuner = self.run.tuner
        self.release_graphs()
        self.model.restart()
        self.optimizer.zero_grad()
        release_cached_memory(self.world.device)
        chosen = "; ".join(f"{name} {value}" for name, value in tuner.facts().items())
        self.run.display.say(f"Step {step} ran out of memory. Taking it again with: {chosen}.")

    def _say(self, message: str) -> None:
        """Prints from any rank, since a capture may fail on one rank alone."""
        if self.world.rank == 0:
            self.run.display.say(message)
        else:
            Display(speaks=True).say(f"Rank {self.world.rank}: {message}")

    def _gradients(
        self, step: int, rank_batch: RankBatch, loss: Loss, count: int, scale: float
    ) -> dict[str, float]:
        """Accumulates and clips the gradients. Returns the loss's metrics and the gradient norm."""
        # The ranks of a TP group need the same dropout masks.
        torch.manual_seed(derived_seed(self.config.train.seed, step, self.world.data_rank))
        set_stage(f"step {step}, forward and backward")
        step_config = self.run.tuner.step_config
        graphs = self._graphs if step_config.cuda_graphs else None
        means = train_step.accumulate_gradients(
            self.model,
            rank_batch.micro_batches,
            count,
            self.world,
            step_config,
            scale,
            loss,
            graphs,
        )
        set_stage(f"step {step}, clipping and update")
        norm = train_step.clip_gradients(self.model, self.config.optimizer.max_grad_norm)
        figures = dict(zip(loss.figures, means.tolist(), strict=True))  # the step's only GPU sync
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

    def stop_if_idle(self) -> None:
        """Call it after the last step, to refuse exporting a model that never changed."""
        if 0 < self.progress.step == self.progress.idle_steps:
            raise UserError(
                f"None of the run's {self.progress.step:,} steps changed a weight, so nothing "
                "is exported. Each had a non-finite loss or gradient, no row that fits, or no "
                "image while the decoder is frozen: see metrics.jsonl. Try train.precision=fp32 "
                "in another output_dir."
            )

    def _stability_settings(self) -> str:
        train, optimizer = self.config.train, vars(self.config.optimizer)
        by_part = [f"{k}={v}" for k, v in optimizer.items() if k.endswith("_lr") and v is not None]
        common = f"{optimizer['lr']} {train.precision} {train.max_skipped_steps}"
        return " ".join([common, *by_part])


def _peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
