"""Opens a checkpoint of any format, from a folder, a run's folder or the hub."""

import os
import re
from pathlib import Path

from checkpoint.adapter.merge import Adapter, adapted, described_with
from checkpoint.adapter.peft import is_adapter, read_adapter, read_origin
from checkpoint.assets.bundle import Assets
from checkpoint.errors import CheckpointError
from checkpoint.fingerprint import weights_fingerprint
from checkpoint.formats.dcp.folder import describe_dcp, is_dcp, open_dcp
from checkpoint.formats.hf.folder import describe_hf, has_hf_weights, open_hf
from checkpoint.formats.native import shard_files, weight_files
from checkpoint.hub import download, once_per_node
from checkpoint.run_layout import RECORD, latest_model
from checkpoint.source import Description, Format, Source
from tiletune.distributed.collectives import all_or_none
from tiletune.models.registry import GATED_CONFIGS, NATIVE_FORMATS, spec_from_config

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(@.+)?")


def find_folder(location: str, *, weights: bool) -> Path:
    """For a hub id, `weights=False` downloads only the settings."""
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
    """Weight files decide first, because exports copy settings files from one format to another."""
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
    """Refuse a folder that holds both a model and a run, as the first release allowed."""
    if (folder / RECORD).is_file() and holds_model(folder) and (trained := latest_model(folder)):
        raise CheckpointError(
            f"{folder} is ambiguous: it holds a model, and a run that trained one. Give {trained} "
            "for the trained model, or copy the other's files to a folder of their own."
        )


def describe(location: str, base: str | None = None) -> Description:
    """Reads no weights, and is not collective. Only `open_source` detects the tables' layout.

    `base` overrides the base model that an adapter names.
    """
    folder = find_folder(location, weights=False)
    if is_adapter(folder):
        return described_with(_describe_base(folder, base), folder, read_origin(folder))
    if base:
        raise CheckpointError(f"{location} is no adapter, so it takes no base. Leave --base out.")
    return _describe(folder)


def describe_gated(location: str) -> Description | None:
    """Describe a known gated model from its built-in config, without network access."""
    if location not in GATED_CONFIGS or Path(location).exists():
        return None
    config, folder = GATED_CONFIGS[location], Path(location)
    assets = Assets(folder, {}).with_settings({"config.json": config})
    return Description(folder, "hf", spec_from_config(config, assets), assets)


def open_source(location: str, base: str | None = None) -> Source:
    """Collective if there is a process group. An adapter opens as its base with it merged in."""
    folder = once_per_node(lambda: find_folder(location, weights=True))
    if not is_adapter(folder):
        return _open(folder)
    source, adapter = _open_pair(folder, base)
    with all_or_none():
        fingerprint = weights_fingerprint(source)
    return adapted(source, fingerprint, adapter, merged=True)


def open_apart(location: str) -> tuple[Source, Adapter | None]:
    """Collective. Like `open_source`, but returns an adapter and its base unmerged."""
    folder = once_per_node(lambda: find_folder(location, weights=True))
    return _open_pair(folder, None) if is_adapter(folder) else (_open(folder), None)


def _open(folder: Path) -> Source:
    with all_or_none():
        description = _describe(folder)
    if description.format == "dcp":
        return open_dcp(description.folder)
    if description.format == "hf":
        return open_hf(description)
    return NATIVE_FORMATS[description.format].open(description)


def _describe(folder: Path) -> Description:
    format = detect_format(folder)
    if format is None:
        raise CheckpointError(
            f"{folder} holds no checkpoint. Give a folder with config.json (Hugging Face), "
            "params.json (Meta), a torchtune state dict or .distcp files, or a run's output_dir."
        )
    if format in NATIVE_FORMATS:
        return NATIVE_FORMATS[format].describe(folder)
    return describe_hf(folder) if format == "hf" else describe_dcp(folder)


def _base_of(adapter: Path, given: str | None) -> str | None:
    """The base's location. None if the adapter's folder holds the base, as transformers allows."""
    return given or (None if has_hf_weights(adapter) else read_origin(adapter).base)


def _describe_base(adapter: Path, given: str | None) -> Description:
    base = _base_of(adapter, given)
    try:
        if base == "":
            raise CheckpointError("It does not name one.")
        if base and Path(base).resolve() == adapter.resolve():
            raise CheckpointError("It names its own folder.")
        return _describe(adapter) if base is None else describe(base)
    except CheckpointError as error:
        raise CheckpointError(
            f"{adapter} is an adapter, and its base model cannot be opened. {error} "
            f"To use another copy, give checkpoint.path=BASE lora.adapter={adapter}, "
            "or --base BASE to convert."
        ) from error


def _open_pair(folder: Path, given: str | None) -> tuple[Source, Adapter]:
    once_per_node(lambda: _describe_base(folder, given))
    location = _base_of(folder, given)
    base = _open(folder) if location is None else open_source(location)
    with all_or_none():
        return base, read_adapter(folder, base.description.spec)
