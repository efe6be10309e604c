"""One file of a dataset, opened with the reader that its content calls for."""

import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Protocol

from checkpoint.storage.files import LFS_POINTER
from tiletune.data.config import DataConfig, SourceConfig
from tiletune.data.files.csv_table import open_csv
from tiletune.data.files.finding import container_of, find_files, is_hub_id
from tiletune.data.files.json_table import open_json
from tiletune.data.files.llama_factory import renames
from tiletune.data.files.text_table import as_utf8
from tiletune.data.rows.conversation import BadRow, Conversation, RowProblem
from tiletune.data.rows.image_finder import ImageFinder
from tiletune.data.rows.shapes import RowReader
from tiletune.errors import UserError

_ARROW_MAGIC = (b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")
_NOT_DATA = {
    LFS_POINTER: "a Git LFS pointer. Run `git lfs pull` to fetch the data",
    b"PK\x03\x04": "a zip archive or an Excel workbook. Unpack it, or save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save the sheet as CSV",
    b"\x28\xb5\x2f\xfd": "compressed with Zstandard. Unpack it, or compress it with gzip",
    b"\xff\xd8\xff": "an image. Give the file that lists images and their text",
    b"\x89PNG": "an image. Give the file that lists images and their text",
}


class Table(Protocol):
    def __len__(self) -> int: ...

    def number(self, index: int) -> int:
        """What a person calls this row: its line in a text file, or else its place from 1."""

    def rows(self, start: int, stop: int) -> Iterator[Any | RowProblem]:
        """Each row as plain Python values, or the reason why it cannot be read."""


@dataclass(frozen=True)
class RowFile:
    name: str
    table: Table
    reader: RowReader

    def __len__(self) -> int:
        return len(self.table)

    def read(self, start: int, stop: int) -> Iterator[Conversation | BadRow]:
        for index, row in enumerate(self.table.rows(start, stop), start):
            yield self.convert(index, row)

    def convert(self, index: int, row: Any) -> Conversation | BadRow:
        origin = f"{self.name}:{self.table.number(index)}"
        if isinstance(row, RowProblem):
            return BadRow(origin, str(row))
        try:
            return self.reader.conversation(row, origin)
        except RowProblem as problem:
            return BadRow(origin, str(problem))


def open_row_files(config: DataConfig, first: int = 0) -> list[list[RowFile]]:
    """The files of each dataset. Ranks that each start at another `first` unpack side by side."""
    return [_open_source(key, source, config, first) for key, source in config.sources().items()]


def _open_source(key: str, source: SourceConfig, config: DataConfig, first: int) -> list[RowFile]:
    stated = {purpose: name for purpose, name in asdict(source.columns).items() if name is not None}
    image_root = source.image_root and Path(source.image_root).expanduser().absolute()
    if image_root and not image_root.is_dir():
        raise UserError(f"{key}.image_root is {source.image_root!r}, which is not a folder.")

    def reader(roots: list[Path], columns: dict[str, str], tags: dict[str, str]) -> RowReader:
        prefixes = (os.path.join(root, "") for root in ([image_root] if image_root else roots))
        images = ImageFinder(tuple(dict.fromkeys(prefixes)), config.allow_urls, key)
        return RowReader(columns | stated, tags, images, source.caption_prompt)

    if is_hub_id(source.path):
        from tiletune.data.files.hub import open_hub  # `datasets` takes seconds to import

        return [RowFile(source.path, open_hub(key, source), reader([Path.cwd()], {}, {}))]

    try:
        folder, files = find_files(key, source)
        opened = {}
        for file in files[first % len(files) :] + files[: first % len(files)]:
            # The files of a mix may well share a name.
            name = str(file.relative_to(folder.parent if config.mix else folder))
            rows = reader([file.parent, folder], *renames(file, folder, source.subset))
            opened[file] = RowFile(name, _open_table(file, name, source.encoding, rows), rows)
    except OSError as error:
        raise UserError(
            f"Cannot read {error.filename or source.path}: {error.strerror}."
        ) from error
    return [opened[file] for file in files]


def _open_table(path: Path, name: str, encoding: str | None, reader: RowReader) -> Table:
    with path.open("rb") as file:
        head = file.read(64)
    for magic, description in _NOT_DATA.items():
        if head.startswith(magic):
            raise UserError(f"{path} is {description}.")
    container = container_of(path.name)
    if container == "arrow" or head.startswith(_ARROW_MAGIC):
        from tiletune.data.files.arrow_table import open_arrow  # spares text files pyarrow's import

        return open_arrow(path)
    text = as_utf8(path, encoding)
    if container is None:
        with text.open("rb") as file:
            start = file.read(2**10).lstrip(b"\xef\xbb\xbf \t\r\n")
        container = "json" if start.startswith((b"[", b"{")) else "csv"
    if container == "csv":
        return open_csv(text, name, reader.header_problem)
    return open_json(text, name, one_document=container == "json")
