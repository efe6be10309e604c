"""Checkpoints on the Hugging Face hub, fetched into its cache."""

from fnmatch import fnmatch
from pathlib import Path

from huggingface_hub import HfApi, snapshot_download, try_to_load_from_cache
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError

from checkpoint.assets import ASSET_NAMES
from checkpoint.errors import CheckpointError
from checkpoint.formats.sidecar import SIDECAR
from checkpoint.manifest import MANIFEST

_ANSWER_SECONDS = 5
_SETTINGS = (*ASSET_NAMES, SIDECAR, "params.json")
# A repository may hold its weights twice. The first of these that it has is fetched.
_HF_WEIGHTS = ("model*.safetensors*", "pytorch_model*.bin*")
_OTHER_WEIGHTS = ("consolidated*.pth", "*model*.pt", "model*.bin")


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
