"""Where unpacked and downloaded files go. Nothing is written beside the user's data."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

import xxhash
from filelock import FileLock

from tiletune.errors import UserError


def cache_folder() -> Path:
    base = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("TILETUNE_CACHE") or Path(base, "tiletune")).absolute()


def cached_file(key: str, version: str, write: Callable[[BinaryIO], None]) -> Path:
    """The file that `write` makes. One process makes it, and it replaces the key's last version."""
    name = xxhash.xxh3_128_hexdigest(os.fsencode(key))
    path = cache_folder() / name[:2] / name / xxhash.xxh3_64_hexdigest(version.encode())
    if path.exists():
        return path
    partial = path.with_name("partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.parent.with_suffix(".lock")):
            if not path.exists():
                for outdated in path.parent.iterdir():
                    outdated.unlink()
                try:
                    with partial.open("wb") as file:
                        write(file)
                    partial.rename(path)
                finally:
                    partial.unlink(missing_ok=True)
    except OSError as error:
        if not error.errno:  # a library's complaint about what it reads
            raise
        raise UserError(
            f"Cannot copy {key} into {cache_folder()} ({error.strerror}). "
            "Set TILETUNE_CACHE to a writable folder with enough room."
        ) from error
    return path


def converted(source: Path, how: str, write: Callable[[BinaryIO], None]) -> Path:
    """Another form of `source`, made again whenever that file changes."""
    status = source.stat()
    version = f"{how} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
    return cached_file(str(source.resolve()), version, write)
