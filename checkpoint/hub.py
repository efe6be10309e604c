"""Checkpoints on the Hugging Face hub, fetched into its cache."""

from fnmatch import fnmatch
from pathlib import Path

from huggingface_hub import HfApi, snapshot_download
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError

from checkpoint.assets import ASSET_NAMES
from checkpoint.errors import CheckpointError
from checkpoint.formats.sidecar import SIDECAR

_ANSWER_SECONDS = 5
_SETTINGS = (*ASSET_NAMES, SIDECAR, "params.json")
# A repository may hold its weights twice. The first of these that it has is fetched.
_WEIGHTS = ("model*.safetensors*", "consolidated*.pth", "pytorch_model*.bin*")


def download(location: str, *, weights: bool) -> Path:
    """`location` is OWNER/NAME or OWNER/NAME@REVISION."""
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
        raise CheckpointError(f"{location} on the hub is empty. Give the id of a model.")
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
    for pattern in _WEIGHTS:
        if held := [name for name in top if fnmatch(name, pattern)]:
            # Only config.json describes a model without the headers of its weights.
            whole = weights or "config.json" not in top or "params.json" in top
            return [name for name in top if name in _SETTINGS] + (held if whole else [])
    return top


def _cached(repository: str, revision: str, cause: Exception) -> Path:
    try:
        return Path(snapshot_download(repository, revision=revision or None, local_files_only=True))
    except Exception:
        raise CheckpointError(
            f"{repository} is not a folder here, and the Hugging Face hub cannot be reached "
            f"({type(cause).__name__}). Check the path, or the network if it is a hub id."
        ) from cause


def _gated(repository: str) -> CheckpointError:
    return CheckpointError(
        f"{repository} is gated. Accept its licence on the Hugging Face hub, "
        "then run `hf auth login` or set HF_TOKEN."
    )
