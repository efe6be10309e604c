"""The best/ export, and the validation scores stored in it."""

import json
import math
from pathlib import Path
from typing import Any

from checkpoint.run_layout import BEST, VALIDATION
from tiletune.config.schema import ValidationConfig
from tiletune.errors import UserError
from tiletune.inference.metrics import LOWER_IS_BETTER
from tiletune.training.resume.state import Progress


def cost_of(metric: str, score: float) -> float:
    """Lower is better."""
    return score if metric in LOWER_IS_BETTER else -score


def stated_validation(run: Path) -> dict[str, Any] | None:
    """The `metric` that chose best/, with its step's line of metrics.jsonl."""
    path = run / BEST / VALIDATION
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else None
    except (ValueError, TypeError) as error:
        raise UserError(f"{path} is damaged ({error}). Move {path.parent} elsewhere.") from error


def kept_best(run: Path, progress: Progress) -> tuple[str | None, float]:
    """The metric that chose best/, and its cost. A run of version 1 has them in its progress."""
    if stated := stated_validation(run):
        return stated["metric"], cost_of(stated["metric"], stated[f"val_{stated['metric']}"])
    if (run / BEST).is_dir() and progress.best_loss is not None:
        return progress.best_metric, progress.best_loss
    return None, math.inf


def refuse_outdating_best(run: Path, config: ValidationConfig, progress: Progress) -> None:
    metric, _ = kept_best(run, progress)
    if config.keeps_best and metric not in (None, config.metric):
        change = f"validation.metric={config.metric} could replace it with a worse one"
    elif stated_validation(run) and not config.keeps_best:
        change = (
            "without validation.keep_best or validation.patience the run would still stand for it"
        )
    else:
        return
    raise UserError(
        f"{run / BEST} holds the model with the best {metric}, and {change}. Restore that key, "
        "or move the folder out of the run's."
    )
