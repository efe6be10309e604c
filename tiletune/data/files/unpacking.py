"""A file's bytes without their compression, and its text as UTF-8."""

import codecs
import io
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from xopen import xopen

from tiletune.data.files.cache import converted
from tiletune.errors import UserError

ENCODING_REMEDY = "Save the file as UTF-8, or name its encoding, such as data.encoding=cp1252"


def damaged(path: Path, error: Exception) -> UserError:
    return UserError(f"{path} is damaged or cut short ({error}). Copy or download it again.")


def encoding_of(content: bytes, stated: str | None) -> str:
    """The Unicode encodings show in the first bytes. Any other has to be stated."""
    evident = json.detect_encoding(content)
    return codecs.lookup(stated).name if stated and evident == "utf-8" else evident


@contextmanager
def unpacked(path: Path) -> Iterator[tuple[BinaryIO, bool]]:
    """The content, and whether it is compressed."""
    # Without a name, xopen goes by content. Browsers unpack a .gz and keep its name.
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
