"""From what a user typed to the folder that holds a checkpoint, and its format."""

import os
import re
from pathlib import Path

from checkpoint.errors import CheckpointError
from checkpoint.formats.dcp import is_dcp
from checkpoint.formats.hf import has_hf_weights
from checkpoint.formats.meta import shard_files
from checkpoint.formats.torchtune import weight_files
from checkpoint.source import Format

# In a run's folder: the step at which final/ was written.
EXPORTED_STEP = ".exported-step"
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(@.+)?")
_STEP = re.compile(r"step-(\d+)")


def find_folder(location: str, *, weights: bool) -> Path:
    """`weights` says whether a hub id must bring more than its settings."""
    path = Path(location).expanduser()
    if location and path.is_dir():
        if not os.access(path, os.R_OK | os.X_OK):
            raise CheckpointError(f"{path} cannot be read. Check its permissions.")
        return path if has_hf_weights(path) or shard_files(path) else _latest_of_run(path) or path
    if path.is_file():
        raise CheckpointError(f"{path} is a file. Give the folder that holds it, {path.parent}.")
    # A name under an existing folder is a mistyped path, and not worth a network call.
    if not _HUB_ID.fullmatch(location) or Path(path.parts[0]).exists():
        raise CheckpointError(
            f"The checkpoint folder {location!r} does not exist (looked in {path.absolute()}). "
            "Give an existing folder, or a hub id such as meta-llama/Llama-3.2-11B-Vision-Instruct."
        )
    from checkpoint.hub import download  # slow to import, and most runs are local

    return download(location, weights=weights)


def detect_format(folder: Path) -> Format | None:
    """By the weights if there are any, because settings travel from one format to the next."""
    if is_dcp(folder):
        return "dcp"
    if has_hf_weights(folder):
        return "hf"
    if shard_files(folder):
        return "meta"
    if weight_files(folder):
        return "torchtune"
    if (folder / "params.json").exists():
        return "meta"
    return "hf" if (folder / "config.json").exists() else None


def _latest_of_run(folder: Path) -> Path | None:
    """The export, unless the run has been extended since."""
    steps = {
        int(match[1]): path
        for path in folder.glob("checkpoints/step-*")
        if (match := _STEP.fullmatch(path.name))
    }
    final, marker = folder / "final", folder / EXPORTED_STEP
    if final.is_dir() and (not marker.exists() or max(steps, default=0) <= int(marker.read_text())):
        return final
    return steps[max(steps)] if steps else None
