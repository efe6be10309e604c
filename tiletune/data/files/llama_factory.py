"""LLaMA-Factory's dataset_info.json, which lists datasets and may rename columns and roles."""

import json
from pathlib import Path
from typing import Any

from tiletune.config.schema import SourceConfig
from tiletune.errors import UserError

_COLUMNS = {
    **{name: name for name in ("messages", "history", "system", "tools", "chosen", "rejected")},
    **{f"{kind}s": kind for kind in ("image", "video", "audio")},
} | {"prompt": "question", "query": "input", "response": "answer", "kto_tag": "verdict"}


def _entries(folder: Path) -> dict[str, dict[str, Any]]:
    path = folder / "dataset_info.json"
    if not path.is_file():
        return {}
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON ({error}). Repair or remove it.") from error
    # `datasets` writes a file of the same name, in which nothing has a file_name.
    return {
        name: entry
        for name, entry in (content.items() if isinstance(content, dict) else ())
        if isinstance(entry, dict)
        and isinstance(entry.get("file_name"), str)
        and (folder / entry["file_name"]).exists()
    }


def listed_files(key: str, config: SourceConfig, folder: Path) -> list[Path]:
    """The file or folder of the chosen entry, if this is a LLaMA-Factory folder."""
    entries = _entries(folder)
    if not entries:
        return []
    name = config.subset or (next(iter(entries)) if len(entries) == 1 else "")
    if name not in entries:
        raise UserError(
            f"{folder / 'dataset_info.json'} lists {', '.join(entries)}. "
            f"Choose one with {key}.subset."
        )
    return [folder / entries[name]["file_name"]]


def renames(file: Path, folder: Path, subset: str | None) -> tuple[dict[str, str], dict[str, str]]:
    """The column names and message tags that dataset_info.json states for this file."""
    for name, entry in _entries(folder).items():
        if file.is_relative_to(folder / entry["file_name"]) and subset in (None, name):
            stated = entry.get("columns") or {}
            columns = {
                ours: stated[theirs] for theirs, ours in _COLUMNS.items() if stated.get(theirs)
            }
            return columns, entry.get("tags") or {}
    return {}, {}
