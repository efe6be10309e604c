"""One file as a table, whichever container it is."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol

from checkpoint.storage.files import LFS_POINTER
from tiletune.data.conversation import RowProblem
from tiletune.data.files.csv_file import HeaderCheck, open_csv
from tiletune.data.files.discovery import container_of
from tiletune.data.files.json_file import CocoTable, open_json
from tiletune.data.files.tar_shard import TarShard
from tiletune.data.files.unpack import as_utf8, encoding_of, unpacked
from tiletune.errors import UserError


class Table(Protocol):
    def __len__(self) -> int: ...

    def number(self, index: int) -> int:
        """What a person calls this row: its line in a text file, or else its place from 1."""

    def rows(self, start: int, stop: int) -> Iterator[Any | RowProblem]:
        """Each row as plain Python values, or the reason why it cannot be read."""


def open_table(path: Path, name: str, encoding: str | None, header_problem: HeaderCheck) -> Table:
    container = container_of(path.name)
    with unpacked(path) as (content, _):
        head = content.read(2**10)
    if head.startswith(LFS_POINTER):
        raise UserError(f"{path} is a Git LFS pointer. Run `git lfs pull` to fetch the data.")
    if container == "tar":
        return TarShard(path, encoding)
    start = head.decode(encoding_of(head, encoding), errors="replace").lstrip()
    if container == "arrow" or "\0" in start[: 16 if container else None]:
        from tiletune.data.files.arrow import open_arrow  # spares text files pyarrow's import

        try:
            return open_arrow(path)
        except UserError as error:
            if container == "arrow":
                raise
            raise UserError(
                f"{path} is neither text nor Parquet or Arrow. If it is a workbook, save the sheet "
                "as CSV. If it is an archive, unpack it. If it is an image, give its folder."
            ) from error
    text = as_utf8(path, encoding)
    if container == "csv" or (container is None and not start.startswith(("[", "{"))):
        return open_csv(text, name, header_problem)
    lists = open_json(text, name, one_document=container != "jsonl")
    if {"images", "annotations"} <= lists.keys():
        return CocoTable(lists["images"], lists["annotations"])
    if len(lists) > 1:
        raise UserError(
            f"{name} holds the lists {', '.join(lists)}. Save one in a file of its own."
        )
    return lists.popitem()[1]
