"""The names in a run's folder, and which model the folder resolves to when it is opened."""

import re
from pathlib import Path

FINAL, ADAPTER, BASE, BEST = "final", "adapter", "base", "best"
EXPORTS = (FINAL, ADAPTER, BASE, BEST)
CHECKPOINTS, RECORD, METRICS = "checkpoints", "run.json", "metrics.jsonl"
CONFIG, COST, PLOT, REFERENCE = "config.yaml", "cost.json", "loss.png", "dpo-reference.txt"
TEACHER_REPLIES = "teacher-replies.txt"
# Within best/: the step of its weights, the metric that chose them, and their scores.
VALIDATION = "validation.json"
# The digests of the images that the run has trained on, one on each line.
TRAINED_IMAGES = "trained-images.txt"
# The path of a local base model. Kept out of adapter/, which is meant for upload.
BASE_LOCATION = ".base-location"
# A file with the step at which final/ was written.
EXPORTED_STEP = ".exported-step"
# The same for adapter/, in a run that writes no final/.
UNMERGED_STEP = ".unmerged-step"
STEP = re.compile(r"step-(0|[1-9][0-9]*)")


def saved_steps(run: Path) -> dict[int, Path]:
    """The step-N folders, newest first. Damaged ones are included."""
    found = ((STEP.fullmatch(path.name), path) for path in (run / CHECKPOINTS).glob("step-*"))
    return dict(sorted(((int(name[1]), path) for name, path in found if name), reverse=True))


def exported_step(run: Path) -> int | None:
    name = _result(run)
    marker = run / (EXPORTED_STEP if name == FINAL else UNMERGED_STEP)
    return int(marker.read_text()) if marker.exists() and (run / name).is_dir() else None


def latest_model(run: Path) -> Path | None:
    """best/ if the run has it. Otherwise the export, or the latest checkpoint if that is newer."""
    if (run / BEST / VALIDATION).exists():
        return run / BEST
    steps, exported, result = saved_steps(run), exported_step(run), run / _result(run)
    if result.is_dir() and (exported is None or max(steps, default=0) <= exported):
        return result
    return next(iter(steps.values()), None)


def run_of(folder: Path) -> Path | None:
    """The run's folder, given that folder, or one of its trained exports or checkpoints."""
    folder = folder.resolve()
    if folder.name in (FINAL, ADAPTER, BEST) and not (folder / RECORD).is_file():
        folder = folder.parent
    elif STEP.fullmatch(folder.name) and folder.parent.name == CHECKPOINTS:
        folder = folder.parent.parent
    return folder if (folder / RECORD).is_file() else None


def _result(run: Path) -> str:
    return ADAPTER if (run / UNMERGED_STEP).exists() and not (run / FINAL).is_dir() else FINAL
