"""Random access to the rows of a text file, through an index of byte ranges."""

import bz2
import codecs
import gzip
import io
import lzma
import zlib
from array import array
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from tiletune.data.files.cache import converted
from tiletune.data.rows.conversation import MAX_ROW_BYTES, RowProblem
from tiletune.errors import UserError

TOO_LARGE = f"the row is over the limit of {MAX_ROW_BYTES >> 20} MiB. Keep its images in files"
ENCODING_REMEDY = "Save the file as UTF-8, or name its encoding, such as data.encoding=cp1252"

_DECOMPRESSORS: dict[bytes, Callable[..., Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
}
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # before UTF-16's, which it starts with
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}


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
    """Each line and where it starts. Of one that is too large, only the beginning is held."""
    start = file.tell()
    while line := file.readline(MAX_ROW_BYTES + 1):
        size = len(line)
        rest = line
        while size > MAX_ROW_BYTES and rest and not rest.endswith(b"\n"):
            rest = file.readline(2**20)
            size += len(rest)
        yield start, line
        start += size


def as_utf8(path: Path, encoding: str | None) -> Path:
    """The file itself if it is plain UTF-8, or else a copy that is."""
    with path.open("rb") as file:
        magic = file.read(8)
    opener = next((o for m, o in _DECOMPRESSORS.items() if magic.startswith(m)), open)

    def read(stream: Any, size: int) -> Any:
        try:
            return stream.read(size)
        except UnicodeError as error:
            raise UserError(f"{path} is not {encoding} text. {ENCODING_REMEDY}.") from error
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            raise UserError(f"{path} is damaged ({error}). Copy or download it again.") from error

    with opener(path, "rb") as file:
        head = read(file, 2**16)
    encoding = _evident_encoding(head) or codecs.lookup(encoding or "utf-8").name
    classic_mac_lines = b"\r" in head.partition(b"\n")[0].rstrip()
    if opener is open and encoding == "utf-8" and not classic_mac_lines:
        return path

    def write(target: BinaryIO) -> None:
        # Bytes that are not UTF-8 pass through, to be reported with their row.
        errors = "surrogateescape" if encoding == "utf-8" else "strict"
        with io.TextIOWrapper(opener(path, "rb"), encoding, errors) as text:
            while chunk := read(text, 2**20):
                target.write(chunk.encode(errors="surrogateescape"))

    return converted(path, encoding, write)


def _evident_encoding(head: bytes) -> str | None:
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if head.startswith(mark):
            return encoding
    # UTF-16 without a mark: the first character is ASCII, so one of its two bytes is zero.
    if head[:2].count(0) == 1:
        return "utf-16-be" if head[0] == 0 else "utf-16-le"
    return None
