"""From what a user typed to the folder that holds a checkpoint."""

import re
from pathlib import Path

from checkpoint.errors import CheckpointError

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(@.+)?")
_STEP = re.compile(r"step-(\d+)")


def find_folder(location: str, *, weights: bool) -> Path:
    """`weights` says whether a hub id must bring more than its settings."""
    path = Path(location).expanduser()
    if location and path.is_dir():
        return _latest_of_run(path) or path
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


def _latest_of_run(folder: Path) -> Path | None:
    if (folder / "final").is_dir():
        return folder / "final"
    steps = {
        int(match[1]): path
        for path in folder.glob("checkpoints/step-*")
        if (match := _STEP.fullmatch(path.name))
    }
    return steps[max(steps)] if steps else None
