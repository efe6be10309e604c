"""From what a user typed to the folder that holds a checkpoint, here or in the hub's cache."""

import os
import re
from pathlib import Path

from checkpoint.errors import CheckpointError
from checkpoint.formats.dcp.folder import is_dcp
from checkpoint.formats.hf.folder import has_hf_weights
from checkpoint.formats.native import shard_files, weight_files
from checkpoint.hub import download
from checkpoint.run_layout import RECORD, latest_model
from checkpoint.source import Format

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(@.+)?")


def find_folder(location: str, *, weights: bool) -> Path:
    """`weights` says whether a hub id must bring more than its settings."""
    path = Path(location).expanduser()
    if location and path.is_dir():
        if not os.access(path, os.R_OK | os.X_OK):
            raise CheckpointError(f"{path} cannot be read. Check its permissions.")
        return path if holds_model(path) else latest_model(path) or path
    if path.is_file():
        raise CheckpointError(f"{path} is a file. Give the folder that holds it, {path.parent}.")
    # A name under an existing folder is a mistyped path, and not worth a network call.
    if not _HUB_ID.fullmatch(location) or Path(path.parts[0]).exists():
        raise CheckpointError(
            f"The checkpoint folder {location!r} does not exist (looked in {path.absolute()}). "
            "Give an existing folder, or a hub id such as HuggingFaceTB/SmolVLM-256M-Instruct."
        )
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


def holds_model(folder: Path) -> bool:
    return has_hf_weights(folder) or bool(shard_files(folder)) or is_dcp(folder)


def refuse_ambiguous(folder: Path) -> None:
    """The first release let a run be started in its own source's folder."""
    if (folder / RECORD).is_file() and holds_model(folder) and (trained := latest_model(folder)):
        raise CheckpointError(
            f"{folder} is ambiguous: it holds a model, and a run that trained one. Give {trained} "
            "for the trained model, or copy the other's files to a folder of their own."
        )
