"""What a run's folder holds, and which of its models the folder itself stands for."""

import re
from pathlib import Path

FINAL, ADAPTER, BASE, BEST = "final", "adapter", "base", "best"
EXPORTS = (FINAL, ADAPTER, BASE, BEST)
CHECKPOINTS = "checkpoints"
# A file with the step at which final/ was written.
EXPORTED_STEP = ".exported-step"
_STEP = re.compile(r"step-(\d+)")


def step_folders(run: Path) -> list[Path]:
    """Whole or not."""
    return list((run / CHECKPOINTS).glob("step-*"))


def latest_model(run: Path) -> Path | None:
    """The export, unless the run has been extended since."""
    steps = {
        int(found[1]): path for path in step_folders(run) if (found := _STEP.fullmatch(path.name))
    }
    final, marker = run / FINAL, run / EXPORTED_STEP
    if final.is_dir() and (not marker.exists() or max(steps, default=0) <= int(marker.read_text())):
        return final
    return steps[max(steps)] if steps else None
