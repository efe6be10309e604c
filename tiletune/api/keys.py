"""Python values as the KEY=VALUE pairs that a command takes."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any

from tiletune.api.rows import save_rows
from tiletune.config_text import kind_of, override_of
from tiletune.data.config import RowsInMemory

IN_MEMORY = "(rows in memory)"
_PAIR = re.compile(r"[+~]*[\w./]+=")
_DATA_PATHS = ("data.path", "validation.path")


def as_overrides(
    given: Sequence[str | Mapping[str, Any]], scratch: Path
) -> tuple[list[str], dict[str, RowsInMemory]]:
    """With the rows that are in memory, saved in `scratch`. A bare path is the checkpoint's."""
    overrides, in_memory = [], {}
    for keys in given:
        if isinstance(keys, str) and _PAIR.match(keys) and not os.path.exists(keys):
            overrides.append(keys)
            continue
        for key, value in _flat(keys if isinstance(keys, Mapping) else {"checkpoint": keys}, ""):
            if key in _DATA_PATHS and not isinstance(value, str | os.PathLike | None):
                file, value = save_rows(key, value, scratch), RowsInMemory(IN_MEMORY)
                value.file, in_memory[key] = str(file), value
            overrides.append(override_of(key, value))
    return overrides, in_memory


def _flat(keys: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for name, value in keys.items():
        key = f"{prefix}{name}"
        is_splits = type(value).__name__.endswith("DatasetDict")
        if isinstance(value, Mapping) and is_dataclass(kind_of(key)) and not is_splits:
            yield from _flat(value, f"{key}.")
        else:
            yield f"{key}.path" if kind_of(f"{key}.path") else key, value
