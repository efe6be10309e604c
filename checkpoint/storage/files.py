"""Reads a checkpoint's files, with errors that name the file and the remedy."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from checkpoint.errors import CheckpointError


def is_lfs_pointer(start: bytes) -> bool:
    return start.startswith(b"version https://git-lfs")


def refuse_lfs_pointer(path: Path, content: bytes) -> None:
    if is_lfs_pointer(content):
        raise CheckpointError(
            f"{path} is a Git LFS pointer, not the file itself. "
            f"Run `git lfs pull` in {path.parent}."
        )


def read_file(path: Path, limit: int = -1) -> bytes:
    """The file's content, or its first `limit` bytes."""
    try:
        with path.open("rb") as file:
            content = file.read(limit)
    except FileNotFoundError as error:
        raise CheckpointError(f"{path} is missing. Copy or download it again.") from error
    except OSError as error:
        raise CheckpointError(f"Cannot read {path}: {error.strerror}.") from error
    refuse_lfs_pointer(path, content)
    return content


def parse_settings(path: Path, content: bytes) -> dict[str, Any]:
    refuse_lfs_pointer(path, content)
    try:
        settings = json.loads(content)
    except ValueError as error:
        raise CheckpointError(f"{path} is not valid JSON ({error}). Download it again.") from error
    if not isinstance(settings, dict):
        raise CheckpointError(f"{path} does not hold a JSON object. Download it again.")
    return settings


@contextmanager
def interpreting(path: Path) -> Iterator[None]:
    """Report a missing key or a bad value in the block as a CheckpointError about `path`."""
    try:
        yield
    except (KeyError, TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
        fault = f"{error} is missing" if isinstance(error, KeyError) else error
        raise CheckpointError(
            f"{path} is not usable: {fault}. Restore the file that came with the weights."
        ) from error


def read_settings(path: Path) -> dict[str, Any]:
    return parse_settings(path, read_file(path))


def settings_bytes(settings: dict[str, Any]) -> bytes:
    return (json.dumps(settings, indent=2, ensure_ascii=False) + "\n").encode()
