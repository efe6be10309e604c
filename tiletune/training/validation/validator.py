"""A run's validations, and which of them is the best."""

import math
from dataclasses import dataclass

from tiletune.builder.model import ShardedModel
from tiletune.distributed.collectives import from_rank_zero
from tiletune.training.dataloader import RunDataLoader
from tiletune.training.datasets import Split
from tiletune.training.objectives.loss import Loss
from tiletune.training.outputs.export import export_best
from tiletune.training.outputs.metrics import Metrics, finite_or_none
from tiletune.training.resume.checkpointer import Checkpointer
from tiletune.training.run import Run
from tiletune.training.validation.best import cost_of, kept_best
from tiletune.training.validation.scores import mean_figures, reply_scores


@dataclass(frozen=True)
class Validator:
    run: Run
    model: ShardedModel
    checkpointer: Checkpointer
    dataloader: RunDataLoader

    def validate(self, split: Split, loss: Loss, metrics: Metrics) -> None:
        """Collective. Adds the scores to the step's `metrics`."""
        progress, settings = self.checkpointer.progress, self.run.config.validation
        scores, metric, folder = self._scores(split, loss), settings.metric, self.run.folder.path
        logged = {f"val_{name}": finite_or_none(score) for name, score in scores.items()}
        cost = cost_of(metric, scores[metric])
        best = progress.best_loss if metric == progress.best_metric else None
        is_best = cost < (math.inf if best is None else best)
        if settings.keeps_best and cost < from_rank_zero(lambda: kept_best(folder, progress))[1]:
            # Export before recording the score, so that a resume retries a failed export.
            export_best(self.run, self.model, {"step": progress.step, **metrics, **logged})
        with self.checkpointer.changing():
            metrics |= logged
            progress.validations_since_best += 1
            if is_best:
                progress.best_metric, progress.best_loss = metric, cost
                progress.validations_since_best = 0
        scored, all_rows = int(scores.pop("samples")), len(split.order.samples)
        figures = ", ".join(f"{name} {score:.4f}" for name, score in scores.items())
        if scored < all_rows:
            figures += (
                f". The loss is of {scored:,} of {all_rows:,} samples: the rest are too long or bad"
            )
        against = "against the teacher: " if self.run.config.train.objective == "distill" else ""
        self.run.display.say(f"Step {progress.step}: validation {against}{figures}")

    def _scores(self, split: Split, loss: Loss) -> dict[str, float]:
        config, world, step = self.run.config, self.run.world, self.checkpointer.progress.step
        steps = range(1, split.order.steps_per_epoch + 1)
        batches = self.dataloader.batches(split, steps, f"step {step}")
        scores = mean_figures(self.model, loss, (batch for batch, _ in batches), world, step)
        if config.validation.metric not in scores or config.train.objective == "distill":
            scores |= reply_scores(self.run, self.model, split, self.dataloader.stop_if_asked)
        return scores
