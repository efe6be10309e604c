"""The training loop."""

from contextlib import closing

from tiletune.builder.model import ShardedModel
from tiletune.training.dataloader import RunDataLoader
from tiletune.training.objectives.objective import Objective
from tiletune.training.optimizer import build_optimizer
from tiletune.training.outputs.metrics import Metrics, MetricsLog
from tiletune.training.resume.checkpointer import Checkpointer
from tiletune.training.run import Run
from tiletune.training.step_runner import StepRunner
from tiletune.training.validation.validator import Validator


class Trainer:
    """Stops by raising. Under `rescued_by(trainer.checkpointer)`, that also saves a checkpoint."""

    def __init__(self, run: Run, model: ShardedModel) -> None:
        optimizer = build_optimizer(model.trainable, run.target.spec, run.config.optimizer)
        self.run, self.checkpointer = run, Checkpointer(run, model, optimizer)
        self.progress = self.checkpointer.progress
        self.dataloader = RunDataLoader(run, self.checkpointer)
        self._runner = StepRunner(run, model, optimizer, self.checkpointer)
        self._validator = Validator(run, model, self.checkpointer, self.dataloader)

    def train(self, objective: Objective, log: MetricsLog | None) -> None:
        config, data, progress = self.run.config, self.run.data, self.progress
        loss, left = objective.loss_on(data.training), range(progress.step + 1, data.steps + 1)
        self._runner.stop_if_diverged()
        with (
            closing(self.dataloader.batches(data.training, left)) as batches,
            self.run.display.bar("step", data.steps, progress.step) as advance,
        ):
            # `unlogged` is set if the last launch ended between a step and its log line.
            while progress.unlogged or (progress.step < data.steps and not self._stops_early()):
                metrics = progress.unlogged or self._runner.take(batches, loss)
                is_due = self._is_due(config.validation.every) and "val_loss" not in metrics
                if (split := data.validation) and is_due:
                    self._validator.validate(split, objective.loss_on(split), metrics)
                if log:
                    log.write(progress.step, metrics)
                with self.checkpointer.changing():
                    progress.unlogged = None
                advance(progress.step, _status(self.run, progress.step, metrics))
                self._runner.stop_if_diverged()
                if self._is_due(config.checkpoint.every):
                    self.checkpointer.save()
            if self._stops_early():
                metric, step = config.validation.metric, progress.step
                self.run.display.say(f"Validation {metric} stopped improving at step {step}.")
                if config.checkpoint.every:
                    self.checkpointer.save()
            self.checkpointer.wait()
        self._runner.release_graphs()
        self._runner.stop_if_idle()

    def close(self) -> None:
        self.checkpointer.close()

    def _stops_early(self) -> bool:
        return self.progress.is_out_of_patience(self.run.config.validation.patience)

    def _is_due(self, every: int) -> bool:
        step = self.progress.step
        return every > 0 and (step % every == 0 or step == self.run.data.steps)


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
