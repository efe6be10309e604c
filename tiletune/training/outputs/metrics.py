"""Logs each step's metrics to metrics.jsonl, and optionally to TensorBoard and wandb."""

import json
import math
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path

from checkpoint.run_layout import METRICS
from checkpoint.storage.durable import write_whole
from tiletune.config.schema import Config
from tiletune.distributed.collectives import all_or_none, rank_and_size
from tiletune.distributed.heartbeat import without_timeout
from tiletune.errors import UserError
from tiletune.training.resume.run_folder import RunFolder

Metrics = dict[str, float | None]
_Tracker = Callable[[int, dict[str, float]], None]


def finite_or_none(value: float) -> float | None:
    """JSON has no NaN."""
    return value if math.isfinite(value) else None


def read_metrics(folder: Path) -> list[Metrics]:
    """Reads the complete lines. A kill may have cut the last one short."""
    path = folder / METRICS
    lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
    rows = []
    for line in lines:
        try:
            rows.append(json.loads(line))
        except ValueError:  # a crash of the machine can leave zeros past the last fsync
            break
    return rows


class MetricsLog:
    """For rank 0. Forgets the steps after `resumed_step`, which are about to be run again."""

    def __init__(
        self, folder: RunFolder, config: Config, resumed_step: int, stack: ExitStack
    ) -> None:
        path = folder.path / METRICS
        kept = [row for row in read_metrics(folder.path) if (row["step"] or 0) <= resumed_step]
        write_whole(path, "".join(json.dumps(row) + "\n" for row in kept))
        self._file = stack.enter_context(path.open("ab", buffering=0))
        self._trackers: list[_Tracker] = []
        if config.log.tensorboard:
            self._trackers.append(_tensorboard(folder, resumed_step, stack))
        if config.log.wandb:
            self._trackers.append(_wandb(folder, config, stack))

    def write(self, step: int, metrics: Metrics) -> None:
        self._file.write(json.dumps({"step": step, **metrics}).encode() + b"\n")
        for track in self._trackers:
            track(step, {key: value for key, value in metrics.items() if value is not None})


@contextmanager
def open_log(folder: RunFolder, config: Config, logged_step: int) -> Iterator[MetricsLog | None]:
    """Collective. Yields None on all ranks but rank 0."""
    with ExitStack() as stack:
        log = None
        with all_or_none(), without_timeout():
            if rank_and_size()[0] == 0:
                log = MetricsLog(folder, config, logged_step, stack)
        yield log


def _tensorboard(folder: RunFolder, resumed_step: int, stack: ExitStack) -> _Tracker:
    from torch.utils.tensorboard import SummaryWriter

    writer = SummaryWriter(folder.path / "tensorboard", purge_step=resumed_step + 1)
    stack.enter_context(writer)

    def track(step: int, metrics: dict[str, float]) -> None:
        for key, value in metrics.items():
            writer.add_scalar(key, value, step)

    return track


def _wandb(folder: RunFolder, config: Config, stack: ExitStack) -> _Tracker:
    import wandb

    offline = os.environ.get("WANDB_MODE") == "offline"
    try:
        run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", "tiletune"),
            name=os.environ.get("WANDB_NAME", folder.path.resolve().name),
            id=folder.run_id,
            resume=None if offline else "allow",
            dir=folder.path,
            config=asdict(config),
            settings=wandb.Settings(silent=True, console="off"),
        )
    except wandb.Error as error:
        raise UserError(
            f"log.wandb cannot start: {error} Run `wandb login`, or set WANDB_MODE=offline."
        ) from error
    stack.callback(run.finish)
    # Use our own step axis, since after a resume wandb would drop the steps that it has seen.
    run.define_metric("*", step_metric="step")
    return lambda step, metrics: run.log({"step": step, **metrics})
