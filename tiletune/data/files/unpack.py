"""Decompressed and re-encoded copies of data files. They go to a cache, never beside the data."""

import codecs
import io
import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import xxhash
from filelock import FileLock
from xopen import xopen

from tiletune.errors import UserError

ENCODING_REMEDY = "Save the file as UTF-8, or name its encoding, such as data.encoding=cp1252"


def cache_folder() -> Path:
    base = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("TILETUNE_CACHE") or Path(base, "tiletune")).absolute()


def cached_file(key: str, version: str, write: Callable[[BinaryIO], None]) -> Path:
    """The path of a cached file. On a miss, one process calls `write` and evicts older versions."""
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
        if not error.errno:  # a library's parse error, not a file system error
            raise
        raise UserError(
            f"Cannot copy {key} into {cache_folder()} ({error.strerror}). "
            "Set TILETUNE_CACHE to a writable folder with enough room."
        ) from error
    return path


def converted(source: Path, how: str, write: Callable[[BinaryIO], None], part: str = "") -> Path:
    """A cached conversion of `source` or a `part` of it, made again whenever that file changes."""
    status = source.stat()
    version = f"{how} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
    return cached_file(f"{source.resolve()}{part and '#'}{part}", version, write)


def version_of(path: Path) -> int:
    status = path.stat()
    return status.st_mtime_ns ^ status.st_size


def damaged(path: Path, error: Exception) -> UserError:
    return UserError(f"{path} is damaged or cut short ({error}). Copy or download it again.")


def encoding_of(content: bytes, stated: str | None) -> str:
    """The Unicode encodings show in the first bytes. Any other has to be stated."""
    evident = json.detect_encoding(content)
    return codecs.lookup(stated).name if stated and evident == "utf-8" else evident


@contextmanager
def unpacked(path: Path) -> Iterator[tuple[BinaryIO, bool]]:
    """The content, and whether it is compressed."""
    # Opened without a name, so that xopen goes by content: browsers unpack a .gz and keep its name.
    with open(os.open(path, os.O_RDONLY), "rb") as raw, xopen(raw, "rb", threads=0) as content:
        try:
            yield content, content is not raw
        except UserError:
            raise
        except Exception as error:  # each decompressor has its own errors
            if isinstance(error, OSError) and error.errno:
                raise
            raise damaged(path, error) from error


def as_utf8(path: Path, stated: str | None) -> Path:
    """The file itself if it is plain UTF-8, or else a copy that is."""
    with unpacked(path) as (content, compressed):
        head = content.read(2**16)
    encoding = encoding_of(head, stated).removesuffix("-sig")
    classic_mac_lines = b"\r" in head.partition(b"\n")[0].rstrip()
    if encoding == "utf-8" and not compressed and not classic_mac_lines:
        return path

    def write(target: BinaryIO) -> None:
        # Bytes that are not UTF-8 pass through, to be reported with their row.
        errors = "surrogateescape" if encoding == "utf-8" else "strict"
        with unpacked(path) as (content, _), io.TextIOWrapper(content, encoding, errors) as text:
            try:
                while chunk := text.read(2**20):
                    target.write(chunk.encode(errors="surrogateescape"))
            except UnicodeError as error:
                raise UserError(f"{path} is not {encoding} text. {ENCODING_REMEDY}.") from error

    return converted(path, encoding, write)
