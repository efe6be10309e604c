"""What a run's folder holds, and which of its models the folder itself stands for."""

import re
from pathlib import Path

FINAL, ADAPTER, BASE, BEST = "final", "adapter", "base", "best"
EXPORTS = (FINAL, ADAPTER, BASE, BEST)
CHECKPOINTS, RECORD, METRICS = "checkpoints", "run.json", "metrics.jsonl"
CONFIG, COST, PLOT, REFERENCE = "config.yaml", "cost.json", "loss.png", "dpo-reference.txt"
# Within best/: the step of its weights, the metric that chose them, and their scores.
VALIDATION = "validation.json"
# The digests of the images that the run has trained on, one on each line.
TRAINED_IMAGES = "trained-images.txt"
# Where a local checkpoint.path lies. The adapter is meant for upload, and so does not say.
BASE_LOCATION = ".base-location"
# A file with the step at which final/ was written.
EXPORTED_STEP = ".exported-step"
# The same for adapter/, in a run that writes no final/.
UNMERGED_STEP = ".unmerged-step"
STEP = re.compile(r"step-(0|[1-9][0-9]*)")


def saved_steps(run: Path) -> dict[int, Path]:
    """Whole or not, and newest first."""
    found = ((STEP.fullmatch(path.name), path) for path in (run / CHECKPOINTS).glob("step-*"))
    return dict(sorted(((int(name[1]), path) for name, path in found if name), reverse=True))


def exported_step(run: Path) -> int | None:
    name = _result(run)
    marker = run / (EXPORTED_STEP if name == FINAL else UNMERGED_STEP)
    return int(marker.read_text()) if marker.exists() and (run / name).is_dir() else None


def latest_model(run: Path) -> Path | None:
    """The best one, if the run keeps it. Or else the export, unless the run has gone on since."""
    if (run / BEST / VALIDATION).exists():
        return run / BEST
    steps, exported, result = saved_steps(run), exported_step(run), run / _result(run)
    if result.is_dir() and (exported is None or max(steps, default=0) <= exported):
        return result
    return next(iter(steps.values()), None)


def run_of(folder: Path) -> Path | None:
    """The run that a folder is, or is a trained export or a checkpoint of."""
    folder = folder.resolve()
    if folder.name in (FINAL, ADAPTER, BEST) and not (folder / RECORD).is_file():
        folder = folder.parent
    elif STEP.fullmatch(folder.name) and folder.parent.name == CHECKPOINTS:
        folder = folder.parent.parent
    return folder if (folder / RECORD).is_file() else None


def _result(run: Path) -> str:
    return ADAPTER if (run / UNMERGED_STEP).exists() and not (run / FINAL).is_dir() else FINAL
