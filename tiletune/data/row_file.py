"""Opens each of a dataset's files as a table of raw rows, paired with the reader of its rows."""

import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from itertools import islice
from pathlib import Path
from typing import Any, Protocol

from checkpoint.storage.files import is_lfs_pointer
from tiletune.config.schema import DataConfig, RowsInMemory
from tiletune.data.conversation import BadRow, Conversation, RowProblem
from tiletune.data.files.csv_file import HeaderCheck, open_csv
from tiletune.data.files.discovery import container_of, find_files, is_hub_id
from tiletune.data.files.image_list import ImageList
from tiletune.data.files.json_file import CocoTable, image_folders, open_json
from tiletune.data.files.line_index import TextTable
from tiletune.data.files.llama_factory import renames
from tiletune.data.files.same_name import CaptionFolder
from tiletune.data.files.tar_shard import TarShard
from tiletune.data.files.unpack import as_utf8, encoding_of, unpacked
from tiletune.data.formats.columns import plain_name
from tiletune.data.formats.image_finder import ImageFinder
from tiletune.data.formats.reader import RowReader, Settings
from tiletune.errors import UserError

_ROWS_THAT_SHOW_LISTS = 256


class Table(Protocol):
    def __len__(self) -> int: ...

    def rows(self, start: int, stop: int) -> Iterator[Any | RowProblem]:
        """Each row as plain Python values, or the reason why it cannot be read."""


def open_table(path: Path, name: str, encoding: str | None, header_problem: HeaderCheck) -> Table:
    container = container_of(path.name)
    with unpacked(path) as (content, _):
        head = content.read(2**10)
    if is_lfs_pointer(head):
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


def origin_of(name: str, table: Table, index: int) -> str:
    """Such as train.jsonl:41. The number is the row's line in a text file, or else its position."""
    return f"{name}:{table.number(index) if isinstance(table, TextTable) else index + 1}"


@dataclass(frozen=True)
class RowFile:
    name: str
    table: Table
    reader: RowReader

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, index: int) -> Conversation | BadRow:
        return self.convert(index, *self.table.rows(index, index + 1))

    def convert(self, index: int, row: Any) -> Conversation | BadRow:
        origin = origin_of(self.name, self.table, index)
        if isinstance(row, RowProblem):
            return BadRow(origin, str(row))
        try:
            return self.reader.conversation(row, origin)
        except RowProblem as problem:
            return BadRow(origin, str(problem))


def open_row_files(
    config: DataConfig, first: int = 0, kind: type[RowReader] = RowReader
) -> list[list[RowFile]]:
    """The files of each dataset. Each rank starts at another `first`, to unpack in parallel."""
    sources = [_open_source(key, config, first, kind) for key in config.sources()]
    for files in sources:
        size = _ROWS_THAT_SHOW_LISTS
        rows = ((file, row) for file in files for row in file.table.rows(0, min(len(file), size)))
        if any(file.reader.answers_with_list(row) for file, row in islice(rows, size)):
            for file in files:
                file.reader.lists_are_answers = True
    return sources


def _open_source(key: str, config: DataConfig, first: int, kind: type[RowReader]) -> list[RowFile]:
    source = config.sources()[key]
    stated = {purpose: name for purpose, name in asdict(source.columns).items() if name is not None}
    image_root = source.image_root and Path(source.image_root).expanduser().absolute()
    if image_root and not image_root.is_dir():
        raise UserError(f"{key}.image_root is {source.image_root!r}, which is not a folder.")

    def reader(roots: list[Path], columns: dict[str, str], tags: dict[str, str]) -> RowReader:
        prefixes = (os.path.join(root, "") for root in ([image_root] if image_root else roots))
        images = ImageFinder(tuple(dict.fromkeys(prefixes)), config.allow_urls, key)
        prompt = config.prompt if source.prompt is None else source.prompt
        system = config.system if source.system is None else source.system
        ignored = frozenset(map(plain_name, source.ignore_columns))
        optional = frozenset(stated if source is config and config.columns_are_optional else ())
        columns, caption = columns | stated, source.caption_prompt
        return kind(Settings(columns, tags, images, prompt, system, caption, ignored, optional))

    if isinstance(source.path, RowsInMemory):  # image paths are relative to the working folder
        file, rows = Path(source.path.file), reader([Path.cwd()], {}, {})
        return [RowFile(file.name, open_table(file, file.name, None, rows.header_problem), rows)]

    if is_hub_id(source.path):
        from tiletune.data.files.hub import open_hub  # `datasets` takes seconds to import

        return [RowFile(source.path, open_hub(key, source), reader([Path.cwd()], {}, {}))]

    try:
        if not kind.needs_answers and (bare := ImageList.at(key, source)):
            return [RowFile(bare.folder.name, bare, reader([bare.folder], {}, {}))]
        folder, files = find_files(key, source)
        if len(files) > 1 and container_of(files[0].name) is None:
            captioned = CaptionFolder(folder, files, source.encoding)
            return [RowFile(folder.name, captioned, reader([folder], {}, {}))]
        opened = {}
        for file in files[first % len(files) :] + files[: first % len(files)]:
            # The files of a mix may well share a name.
            name = str(file.relative_to(folder.parent if config.mix else folder))
            rows = reader(
                [file.parent, folder, *image_folders(file)], *renames(file, folder, source.subset)
            )
            table = open_table(file, name, source.encoding, rows.header_problem)
            opened[file] = RowFile(name, table, rows)
    except OSError as error:
        raise UserError(
            f"Cannot read {error.filename or source.path}: {error.strerror}."
        ) from error
    return [opened[file] for file in files]
