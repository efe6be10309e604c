"""From what a user typed to the folder that holds a checkpoint, here or in the hub's cache."""

import os
import re
from fnmatch import fnmatch
from pathlib import Path

from checkpoint.assets.bundle import ASSET_NAMES
from checkpoint.errors import CheckpointError
from checkpoint.formats.dcp.folder import is_dcp
from checkpoint.formats.dcp.manifest import MANIFEST
from checkpoint.formats.hf.folder import has_hf_weights
from checkpoint.formats.native.conventions import SIDECAR
from checkpoint.formats.native.meta import shard_files
from checkpoint.formats.native.torchtune import weight_files
from checkpoint.run_layout import latest_model
from checkpoint.source import Format

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(@.+)?")
_ANSWER_SECONDS = 5
_SETTINGS = (*ASSET_NAMES, SIDECAR, "params.json")
# A repository may hold its weights twice. The first of these that it has is fetched.
_HF_WEIGHTS = ("model*.safetensors*", "pytorch_model*.bin*")
_OTHER_WEIGHTS = ("consolidated*.pth", "*model*.pt", "model*.bin")


def find_folder(location: str, *, weights: bool) -> Path:
    """`weights` says whether a hub id must bring more than its settings."""
    path = Path(location).expanduser()
    if location and path.is_dir():
        if not os.access(path, os.R_OK | os.X_OK):
            raise CheckpointError(f"{path} cannot be read. Check its permissions.")
        return path if has_hf_weights(path) or shard_files(path) else latest_model(path) or path
    if path.is_file():
        raise CheckpointError(f"{path} is a file. Give the folder that holds it, {path.parent}.")
    # A name under an existing folder is a mistyped path, and not worth a network call.
    if not _HUB_ID.fullmatch(location) or Path(path.parts[0]).exists():
        raise CheckpointError(
            f"The checkpoint folder {location!r} does not exist (looked in {path.absolute()}). "
            "Give an existing folder, or a hub id such as HuggingFaceTB/SmolVLM-256M-Instruct."
        )

    return _download(location, weights=weights)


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


def _download(location: str, *, weights: bool) -> Path:
    """`location` is OWNER/NAME or OWNER/NAME@REVISION."""
    # Slow to import, and most runs are local.
    from huggingface_hub import HfApi, snapshot_download
    from huggingface_hub.errors import (
        GatedRepoError,
        RepositoryNotFoundError,
        RevisionNotFoundError,
    )

    repository, _, revision = location.partition("@")
    try:
        listing = HfApi().model_info(repository, revision=revision or None, timeout=_ANSWER_SECONDS)
    except GatedRepoError as error:
        raise _gated(repository) from error
    except (RepositoryNotFoundError, RevisionNotFoundError) as error:
        raise CheckpointError(
            f"{location} is neither a folder nor a model on the Hugging Face hub. "
            "Check the spelling. For a private model, run `hf auth login`."
        ) from error
    except Exception as error:  # the HTTP library, and so its errors, vary with the hub's version
        return _cached(repository, revision, error)

    wanted = _needed([file.rfilename for file in listing.siblings or []], weights)
    if not wanted:
        raise CheckpointError(f"{location} on the hub holds no checkpoint. Give the id of a model.")
    try:
        return Path(snapshot_download(repository, revision=revision or None, allow_patterns=wanted))
    except GatedRepoError as error:
        raise _gated(repository) from error
    except Exception as error:
        raise CheckpointError(
            f"The download of {location} failed: {error}. Run the same command to continue it."
        ) from error


def _needed(files: list[str], weights: bool) -> list[str]:
    top = [name for name in files if "/" not in name]  # original/ repeats the weights
    if any(name.endswith(".distcp") for name in top):
        return files
    settings = [name for name in top if name in _SETTINGS]
    if "adapter_config.json" in top:
        return settings + [name for name in top if name.startswith("adapter_")]
    for pattern in (*_HF_WEIGHTS, *_OTHER_WEIGHTS):
        if held := [name for name in top if fnmatch(name, pattern)]:
            # The other formats are described by the headers of their weights.
            return settings + (held if weights or pattern in _OTHER_WEIGHTS else [])
    return settings


def _cached(repository: str, revision: str, cause: Exception) -> Path:
    from huggingface_hub import try_to_load_from_cache

    for name in (*_SETTINGS, MANIFEST):
        found = try_to_load_from_cache(repository, name, revision=revision or None)
        if isinstance(found, str):
            return Path(found).parent
    raise CheckpointError(
        f"{repository} is not a folder here, and the Hugging Face hub cannot be reached "
        f"({type(cause).__name__}). Check the path, or the network if it is a hub id."
    ) from cause


def _gated(repository: str) -> CheckpointError:
    return CheckpointError(
        f"{repository} is gated. Accept its licence on the Hugging Face hub, "
        "then run `hf auth login` or set HF_TOKEN."
    )
