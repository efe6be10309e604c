"""The Hugging Face hub: downloading a model, and the hub id and licence that a checkpoint has."""

import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypeVar

import yaml

from checkpoint.assets.bundle import ASSET_NAMES
from checkpoint.errors import CheckpointError
from checkpoint.formats.dcp.manifest import MANIFEST
from checkpoint.formats.native import SIDECAR
from tiletune.distributed.collectives import all_gather_objects, all_or_none, rank_and_size
from tiletune.distributed.heartbeat import without_timeout

CARD = "README.md"
LICENCE_FILES = ("LICENSE*", "LICENCE*", "NOTICE*", "USE_POLICY*")
_LICENCE_FIELDS = ("license", "license_name", "license_link")
_CACHED = re.compile(r"/models--(?P<owner>[^/]+?)--(?P<name>[^/]+)/snapshots/(?P<commit>\w+)$")
_FRONT_MATTER = re.compile(r"---\s*\n(.*?)\n---", re.DOTALL)
T = TypeVar("T")

_ADAPTER = "adapter_config.json"
# A repository has one of these, unless it is a bare state dict.
_ENTRIES = ("config.json", _ADAPTER, "params.json", MANIFEST, SIDECAR)
_SETTINGS = (*ASSET_NAMES, *_ENTRIES, "adapter_model.*")
# A repository may hold its weights in two formats. Only the first pattern that matches is fetched.
_HF_WEIGHTS = ("model*.safetensors*", "pytorch_model*.bin*")
_OTHER_WEIGHTS = ("consolidated*.pth", "*model*.pt", "model*.bin")

# Snapshots downloaded so far, by location. A process stays on the first commit that it saw.
_settings: dict[str, Path] = {}
_with_weights: dict[str, Path] = {}


@dataclass(frozen=True)
class Provenance:
    hub_id: str | None  # of this model, or else of the nearest base model that has one
    licence: Mapping[str, str]  # model card fields
    licence_files: Mapping[str, bytes]

    @classmethod
    def of(cls, folder: Path) -> Self:
        card = _card_fields(folder / CARD)
        hub_id = (hub_location(folder) or "").partition("@")[0]
        # Only in tiletune's own cards is base_model the nearest model that has a hub id.
        if not hub_id and "tiletune" in (card.get("tags") or ()):
            hub_id = str(card.get("base_model") or "")
        paths = [path for pattern in LICENCE_FILES for path in folder.glob(pattern)]
        return cls(
            hub_id or None,
            {name: card[name] for name in _LICENCE_FIELDS if card.get(name)},
            {path.name: path.read_bytes() for path in paths if path.is_file()},
        )


def hub_location(folder: Path) -> str | None:
    """OWNER/NAME@COMMIT, for a snapshot in the hub's cache."""
    found = _CACHED.search(str(folder.resolve()))
    return "{owner}/{name}@{commit}".format_map(found.groupdict()) if found else None


def _card_fields(path: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError, TypeError, yaml.YAMLError):  # a card is free text
        if found := _FRONT_MATTER.match(path.read_text(encoding="utf-8-sig")):
            return dict(yaml.safe_load(found[1]))
    return {}


def download(location: str, *, weights: bool) -> Path:
    """`location` is OWNER/NAME or OWNER/NAME@REVISION. Returns its snapshot in the cache."""
    try:
        with without_timeout():
            if location not in _settings:
                _settings[location] = _download_settings(location)
            folder = _settings[location]
            # Without either file, `describe` needs the headers of the weight files.
            described = any((folder / name).exists() for name in ("config.json", _ADAPTER))
            if location not in _with_weights and (weights or not described):
                _with_weights[location] = _download_weights(location.partition("@")[0], folder)
                with suppress(Exception):  # a cache that lacks these must still work offline
                    _snapshot(location.partition("@")[0], folder.name, CARD, *LICENCE_FILES)
    except CheckpointError:
        raise
    except Exception as error:  # the HTTP library, and so its errors, vary with the hub's version
        raise CheckpointError(_explain(location, error)) from error
    return folder


def once_per_node(work: Callable[[], T]) -> T:
    """Collective. Local rank 0 runs `work` first, so that the other ranks reuse its downloads."""
    rank, _ = rank_and_size()
    first = max(rank - int(os.environ.get("LOCAL_RANK", "0")), 0)
    with all_or_none():
        if rank == first:
            result = work()
    known = all_gather_objects((_settings, _with_weights))
    with all_or_none():
        _settings.update(known[first][0])
        _with_weights.update(known[first][1])
        for location, folder in _settings.items():
            if (other := known[0][0].get(location, folder)).name != folder.name:
                raise CheckpointError(
                    f"{location} is commit {other.name} on the first node and {folder.name} on "
                    f"another. Give {location.partition('@')[0]}@{other.name}."
                )
        if rank != first:
            result = work()
    return result


def _download_settings(location: str) -> Path:
    # Slow to import, and most runs are local.
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    repository, _, named = location.partition("@")
    revision = named or None

    def is_uncached(name: str) -> bool:
        return not isinstance(try_to_load_from_cache(repository, name, revision=revision), str)

    # Resolve the revision with hf_hub_download, which retries. snapshot_download does not.
    for name in sorted(_ENTRIES, key=is_uncached):
        try:
            revision = Path(hf_hub_download(repository, name, revision=revision)).parent.name
            break
        except EntryNotFoundError as error:
            if isinstance(error, LocalEntryNotFoundError):
                raise
    return _snapshot(repository, revision)


def _download_weights(repository: str, folder: Path) -> Path:
    if (folder / MANIFEST).exists():
        _snapshot(repository, folder.name, "*.distcp", ".metadata", "assets/*")
    for pattern in (*_HF_WEIGHTS, *_OTHER_WEIGHTS):
        if any(_snapshot(repository, folder.name, pattern).glob(pattern)):
            return folder
    if not any((folder / name).exists() for name in (_ADAPTER, MANIFEST)):
        raise CheckpointError(_incomplete(repository, folder, "The hub gave none for it"))
    return folder


def _snapshot(repository: str, revision: str | None, *more: str) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import tqdm

    class Bar(tqdm):
        """A progress bar that appears only for downloads that take over 2 seconds."""

        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"delay": 2})  # type: ignore[no-untyped-call]

    subfolders = None if "assets/*" in more else "*/*"  # original/ repeats the weights
    return Path(
        snapshot_download(
            repository,
            revision=revision,
            allow_patterns=[*_SETTINGS, *more],
            ignore_patterns=subfolders,
            tqdm_class=Bar,
        )
    )


def _explain(location: str, error: Exception) -> str:
    from huggingface_hub import errors

    repository, _, revision = location.partition("@")
    cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else None
    cause = cause or error
    if isinstance(cause, errors.GatedRepoError):
        return (
            f"{repository} is gated. Accept its licence on the Hugging Face hub, "
            "then run `hf auth login` or set HF_TOKEN."
        )
    if isinstance(cause, errors.RevisionNotFoundError):
        return (
            f"{repository} has no revision {revision!r}. Give one of its branches, tags or commits."
        )
    if isinstance(cause, errors.RepositoryNotFoundError):
        return (
            f"{location} is neither a folder nor a model on the Hugging Face hub. "
            "Check the spelling. For a private model, run `hf auth login`."
        )
    if isinstance(cause, errors.HfHubHTTPError):
        reason = f"{cause.response.status_code}, {cause.server_message or 'with no reason'}"
        return (
            f"The Hugging Face hub refused {location}: {reason.rstrip('.')}. Mend that and retry."
        )
    reason = f"The Hugging Face hub cannot be reached, or the download failed ({cause!r})"
    if location in _settings:
        return _incomplete(repository, _settings[location], reason)
    return f"{location} is not a folder here. {reason}. Check the path, or else the network."


def _incomplete(repository: str, folder: Path, reason: str) -> str:
    snapshots = (other for other in folder.parent.iterdir() if other != folder)
    older = [o for o in snapshots if any(any(o.glob(p)) for p in (*_HF_WEIGHTS, *_OTHER_WEIGHTS))]
    offers = "".join(f", or give {repository}@{other.name}, which is cached" for other in older)
    return (
        f"Revision {folder.name} of {repository} is incomplete: the cache lacks its weights. "
        f"{reason}. Run the same command online{offers}."
    )
