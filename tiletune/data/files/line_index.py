"""Random access to the rows of a text file, through an index of byte ranges."""

import zlib
from array import array
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from tiletune.data.conversation import MAX_ROW_BYTES, RowProblem
from tiletune.data.files.unpack import ENCODING_REMEDY
from tiletune.errors import UserError

TOO_LARGE = f"the row is over the limit of {MAX_ROW_BYTES >> 20} MiB. Keep its images in files"


class TextTable:
    """Holds 20 bytes per row and no open file, so it survives a fork and pickles."""

    def __init__(self, path: Path, parse: Callable[[str], Any]) -> None:
        self._path = path
        self._parse = parse
        self._starts = array("Q")
        self._sizes = array("I")
        self._numbers = array("I")
        self._checksums = array("I")

    def add(self, number: int, start: int, content: bytes) -> None:
        self._starts.append(start)
        self._sizes.append(len(content))
        self._numbers.append(number)
        self._checksums.append(zlib.crc32(content))

    def __len__(self) -> int:
        return len(self._starts)

    def number(self, index: int) -> int:
        """The row's number in messages: its line or, in a JSON list, its position from 1."""
        return self._numbers[index]

    def rows(self, start: int, stop: int) -> Iterator[Any | RowProblem]:
        try:
            with self._path.open("rb") as file:
                for index in range(start, stop):
                    yield self._read(file, index)
        except OSError as error:
            raise UserError(f"Cannot read {self._path} any more: {error.strerror}.") from error

    def _read(self, file: BinaryIO, index: int) -> Any | RowProblem:
        if self._sizes[index] > MAX_ROW_BYTES:
            return RowProblem(TOO_LARGE)
        file.seek(self._starts[index])
        content = file.read(self._sizes[index])
        if zlib.crc32(content) != self._checksums[index]:
            raise UserError(
                f"{self._path} was edited during the run, at or before row {self.number(index)}. "
                "Restore it to resume, or start a new run."
            )
        try:
            return self._parse(content.decode().removeprefix("\ufeff"))
        except UnicodeDecodeError as error:
            return RowProblem(f"byte {content[error.start]:#x} is not UTF-8. {ENCODING_REMEDY}")
        except RowProblem as problem:
            return problem


def lines(file: BinaryIO) -> Iterator[tuple[int, bytes]]:
    """Each line's offset and bytes. A line over MAX_ROW_BYTES is truncated."""
    start = file.tell()
    while line := file.readline(MAX_ROW_BYTES + 1):
        size = len(line)
        rest = line
        while size > MAX_ROW_BYTES and rest and not rest.endswith(b"\n"):
            rest = file.readline(2**20)
            size += len(rest)
        yield start, line
        start += size
