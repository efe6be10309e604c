"""Python values as the KEY=VALUE pairs that a command takes."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any

from tiletune.api.rows import save_rows
from tiletune.config_text import kind_of, override_of

_PAIR = re.compile(r"[+~]*[\w./]+=")
_DATA_PATHS = ("data.path", "validation.path")


def as_overrides(given: Sequence[str | Mapping[str, Any]], scratch: Path) -> list[str]:
    """Rows that are in memory are saved in `scratch`. A bare path is the checkpoint's."""
    overrides, in_memory = [], []
    for keys in given:
        if isinstance(keys, str) and _PAIR.match(keys) and not os.path.exists(keys):
            overrides.append(keys)
            continue
        for key, value in _flat(keys if isinstance(keys, Mapping) else {"checkpoint": keys}, ""):
            if key in _DATA_PATHS and not isinstance(value, str | os.PathLike | None):
                value = save_rows(key, value, scratch)
                in_memory.append(key)
            overrides.append(override_of(key, value))
    # Such rows lie beside no file, so their relative paths start where the caller's do.
    if sum(pair.partition("=")[0] in _DATA_PATHS for pair in overrides) == len(in_memory) > 0:
        overrides.insert(0, override_of("data.image_root", Path.cwd()))
    return overrides


def _flat(keys: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for name, value in keys.items():
        key = f"{prefix}{name}"
        is_splits = type(value).__name__.endswith("DatasetDict")
        if isinstance(value, Mapping) and is_dataclass(kind_of(key)) and not is_splits:
            yield from _flat(value, f"{key}.")
        else:
            yield f"{key}.path" if kind_of(f"{key}.path") else key, value
