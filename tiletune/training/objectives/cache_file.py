"""A file of results that a run computes before its first step: a header, then a record a line.

Each line starts with its checksum, so that a crash or damage loses only that line.
"""

import json
import os
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from checkpoint.storage.durable import write_whole

Record = dict[str, Any]


def read_records(path: Path) -> Iterator[tuple[int, Record]]:
    """The sound lines, the header included, each with its offset in the file."""
    if not path.exists():
        return
    offset = 0
    with path.open("rb") as file:
        for line in file:
            if (record := _parsed(line)) is not None:
                yield offset, record
            offset += len(line)


def record_at(path: Path, offset: int) -> Record | None:
    with path.open("rb") as file:
        file.seek(offset)
        return _parsed(file.readline())


def write_records(path: Path, records: Iterable[Record]) -> None:
    write_whole(path, "".join(map(_line, records)))


def append_records(path: Path, records: Iterable[Record]) -> None:
    with path.open("a") as file:
        file.write("".join(map(_line, records)))


def end_last_line(path: Path) -> None:
    """A kill may have cut it short, and the next record must not be joined to it."""
    with path.open("rb+") as file:
        file.seek(-1, os.SEEK_END)
        if file.read() != b"\n":
            file.write(b"\n")


def _parsed(line: bytes) -> Record | None:
    check, _, text = line.rstrip(b"\r\n").partition(b" ")
    return dict(json.loads(text)) if text and check == _checksum(text) else None


def _line(record: Record) -> str:
    text = json.dumps(record)
    return f"{_checksum(text.encode()).decode()} {text}\n"


def _checksum(text: bytes) -> bytes:
    return b"%08x" % zlib.crc32(text)
