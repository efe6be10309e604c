"""Opens each of a dataset's files as a table of raw rows, paired with the reader of its rows."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any, Protocol

from checkpoint.storage.files import is_lfs_pointer
from tiletune.config.schema import DataConfig, RowsInMemory, SourceConfig
from tiletune.data.conversation import BadRow, Conversation, RowProblem, UnclearText
from tiletune.data.files.class_folders import ClassFolders
from tiletune.data.files.csv_file import HeaderCheck, open_csv
from tiletune.data.files.discovery import (
    container_of,
    find_files,
    holds_rows,
    is_hub_id,
    is_visible,
    local_path,
    walk,
)
from tiletune.data.files.image_list import list_images
from tiletune.data.files.json_file import CocoTable, image_folders, open_json
from tiletune.data.files.line_index import TextTable
from tiletune.data.files.llama_factory import renames
from tiletune.data.files.pages import with_pages
from tiletune.data.files.same_name import CaptionFolder, are_captioned
from tiletune.data.files.suffixes import IMAGE_SUFFIXES, suffix_of
from tiletune.data.files.tar_shard import open_tar
from tiletune.data.files.unpack import as_utf8, encoding_of, unpacked
from tiletune.data.files.workbook import Sheet
from tiletune.data.formats.columns import plain_name
from tiletune.data.formats.image_finder import ImageFinder
from tiletune.data.formats.reader import RowReader, Settings
from tiletune.data.formats.suggestions import KEYS
from tiletune.errors import UserError, count

_FIRST_ROWS = 256


class Table(Protocol):
    def __len__(self) -> int: ...

    def rows(self, start: int, stop: int) -> Iterator[Any | RowProblem]:
        """Each row as plain Python values, or the reason why it cannot be read."""


def open_table(
    path: Path,
    name: str,
    source: SourceConfig,
    header_problem: HeaderCheck,
    key: str = "data",
    needs_answers: bool = True,
) -> Table:
    container, encoding = container_of(path.name), source.encoding
    with unpacked(path) as (content, _):
        head = content.read(2**10)
    if is_lfs_pointer(head):
        raise UserError(f"{path} is a Git LFS pointer. Run `git lfs pull` to fetch the data.")
    if container == "tar":
        return open_tar(path, source, needs_answers)
    if container == "workbook":
        sheet = None if _is_folder(source) else source.subset  # of a folder, it is a subfolder
        return Sheet(path, name, sheet, key, header_problem)
    if suffix_of(path.name) in IMAGE_SUFFIXES:
        raise UserError(f"{path} has no answers. Name it in a data file, and give that instead.")
    start = head.decode(encoding_of(head, encoding), errors="replace").lstrip()
    if container == "arrow" or "\0" in start[: 16 if container else None]:
        from tiletune.data.files.arrow import open_arrow  # spares text files pyarrow's import

        try:
            return open_arrow(path, source.has_version_1_files)
        except UserError as error:
            if container == "arrow":
                raise
            raise UserError(
                f"{path} is neither text nor Parquet or Arrow. If it is a workbook, save it as "
                ".xlsx. If it is an archive, unpack it. If it is an image, give its folder."
            ) from error
    text = as_utf8(path, encoding)
    if container == "csv" or (container is None and not start.startswith(("[", "{"))):
        return open_csv(text, name, header_problem)
    lists = open_json(text, name, header_problem, one_document=container != "jsonl")
    if {"images", "annotations"} <= lists.keys():
        return CocoTable(lists["images"], lists["annotations"])
    if len(lists) > 1:
        raise UserError(
            f"{name} holds the lists {', '.join(lists)}. Save one in a file of its own."
        )
    return lists.popitem()[1]


def _is_folder(source: SourceConfig) -> bool:
    return os.path.isdir(local_path(source))


def origin_of(name: str, table: Table, index: int) -> str:
    """Such as train.jsonl:41. The number is the row's line in a text file, or else its position."""
    return f"{name}:{table.number(index) if isinstance(table, (TextTable, Sheet)) else index + 1}"


@dataclass(frozen=True)
class RowFile:
    name: str
    table: Table
    reader: RowReader
    is_version_1: bool = False
    beside: Sequence[str] = ()  # files of its folder that no row can name

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, index: int) -> Conversation | BadRow:
        return self.convert(index, *self.table.rows(index, index + 1))

    def convert(self, index: int, row: Any) -> Conversation | BadRow:
        origin = origin_of(self.name, self.table, index)
        if isinstance(row, RowProblem):
            return BadRow(origin, str(row))
        try:
            if isinstance(self.table, Sheet):
                return with_pages(self._of_sheet(row, origin, self.table.has_pictures))
            conversation = self.reader.conversation(row, origin)
            return conversation if self.is_version_1 else with_pages(conversation)
        except RowProblem as problem:
            return BadRow(origin, str(problem))

    def _of_sheet(self, row: dict[str, Any], origin: str, has_pictures: bool) -> Conversation:
        unclear = {name: cell for name, cell in row.items() if isinstance(cell, UnclearText)}
        try:
            conversation = self.reader.conversation(row, origin)
        except RowProblem as problem:
            causes = [str(problem), *(f"Its {cell.problem}" for cell in unclear.values())]
            raise RowProblem(". ".join(causes)) from None
        for name in unclear.keys() & conversation.read:
            raise RowProblem(unclear[name].problem)
        if has_pictures and not conversation.images:
            raise RowProblem(
                "the workbook holds pictures, which are not read. Save each as a file, and name it "
                "in a column called image"
            )
        return conversation


def passed_over(sources: list[list[RowFile]]) -> str:
    """Such as "passed over 2 files (first: notes.txt)". Empty if there are none."""
    names = [
        name
        for file in chain.from_iterable(sources)
        for name in (*getattr(file.table, "passed_over", ()), *file.beside)
    ]
    return f"passed over {count(len(names), 'file')} (first: {names[0]})" if names else ""


def open_row_files(
    config: DataConfig, first: int = 0, kind: type[RowReader] = RowReader
) -> list[list[RowFile]]:
    """The files of each dataset. Each rank starts at another `first`, to unpack in parallel."""
    sources = [_open_source(key, config, first, kind) for key in config.sources()]
    for files in sources:
        _judge_answers(files)
        if config.bad_rows == "stop":
            _refuse_unclear_columns(files[0])
    return sources


def _judge_answers(files: list[RowFile]) -> None:
    """Decide for the whole answer column what a list means, and how an option is named."""
    rows = ((file, row) for file in files for row in file.table.rows(0, len(file)))
    forms: Counter[str] = Counter()
    for file, row in islice(rows, _FIRST_ROWS):
        forms += file.reader.answer_forms(row)
    lists_are_answers = forms.pop("list", 0) > 0
    # Where 2 is both an option's text and a position, read on until a row shows which is meant.
    while forms["text"] and forms["text"] in (forms["letter"], forms["position"]):
        if (following := next(rows, None)) is None:
            break
        forms += following[0].reader.answer_forms(following[1])
    for file in files:
        file.reader.lists_are_answers = lists_are_answers
        file.reader.option_form = max(("text", "letter", "position"), key=forms.__getitem__)


def _refuse_unclear_columns(file: RowFile) -> None:
    """At once, since a check of every row of a large file would only repeat the message."""
    rows = (file[index] for index in range(_FIRST_ROWS))
    if len(file) > _FIRST_ROWS and all(isinstance(r, BadRow) and KEYS in r.cause for r in rows):
        raise UserError(f"The first {_FIRST_ROWS} rows all have unclear columns.\n  {file[0]}")


def _open_source(key: str, config: DataConfig, first: int, kind: type[RowReader]) -> list[RowFile]:
    source = config.sources()[key]
    stated = {purpose: name for purpose, name in asdict(source.columns).items() if name is not None}
    image_root = source.image_root and Path(source.image_root).expanduser().absolute()
    if image_root and not image_root.is_dir():
        raise UserError(f"{key}.image_root is {source.image_root!r}, which is not a folder.")

    prompt = config.prompt if source.prompt is None else source.prompt
    is_old = source.has_version_1_files

    def reader(roots: list[Path], columns: dict[str, str], tags: dict[str, str]) -> RowReader:
        prefixes = (os.path.join(root, "") for root in ([image_root] if image_root else roots))
        images = ImageFinder(tuple(dict.fromkeys(prefixes)), config.allow_urls, key, is_old)
        system = config.system if source.system is None else source.system
        ignored = frozenset(map(plain_name, source.ignore_columns))
        optional = frozenset(stated if source is config and config.columns_are_optional else ())
        columns, caption = columns | stated, source.caption_prompt
        return kind(Settings(columns, tags, images, prompt, system, caption, ignored, optional))

    if isinstance(source.path, RowsInMemory):  # image paths are relative to the working folder
        file, rows = Path(source.path.file), reader([Path.cwd()], {}, {})
        saved = SourceConfig()
        saved.has_version_1_files = is_old
        table = open_table(file, file.name, saved, rows.header_problem)
        return [RowFile(file.name, table, rows, is_old)]

    if is_hub_id(source.path):
        from tiletune.data.files.hub import open_hub  # `datasets` takes seconds to import

        return [RowFile(source.path, open_hub(key, source), reader([Path.cwd()], {}, {}), is_old)]

    try:
        if not kind.needs_answers and (listed := list_images(key, source)):
            folder, table = listed
            return [RowFile(folder.name, table, reader([folder], {}, {}), is_old)]
        folder, files = find_files(key, source)
        if container_of(files[0].name) is None and _is_folder(source):
            table = _without_data_file(key, source, folder, files, prompt)
            return [RowFile(folder.name, table, reader([folder], {}, {}), is_old)]
        opened = {}
        for file in files[first % len(files) :] + files[: first % len(files)]:
            # The files of a mix may well share a name.
            name = str(file.relative_to(folder.parent if config.mix else folder))
            rows = reader(
                [file.parent, folder, *image_folders(file)], *renames(file, folder, source.subset)
            )
            table = open_table(file, name, source, rows.header_problem, key, kind.needs_answers)
            opened[file] = RowFile(name, table, rows, is_old)
        if _is_folder(source):
            opened[files[0]] = replace(opened[files[0]], beside=_unread(source, folder, files))
    except OSError as error:
        raise UserError(
            f"Cannot read {error.filename or source.path}: {error.strerror}."
        ) from error
    return [opened[file] for file in files]


def _unread(source: SourceConfig, folder: Path, files: list[Path]) -> list[str]:
    """Data files that no key left out, such as blood_test.jsonl, and loose files beside shards."""
    tables = set() if source.split or source.subset else set(walk(folder, holds_rows)) - set(files)
    unread = sorted(tables)
    if container_of(files[0].name) == "tar":
        unread += walk(folder, lambda path: is_visible(path) and not container_of(path))
    return [str(file.relative_to(folder)) for file in unread]


def _without_data_file(
    key: str, source: SourceConfig, folder: Path, files: list[Path], prompt: str | None
) -> Table:
    if are_captioned(files) or are_captioned(walk(folder, is_visible)):  # in another split
        return CaptionFolder(folder, files, source)
    if not prompt:
        raise UserError(
            f"{folder} holds no data file. If the name of an image's folder, such as "
            f"{files[0].parent.name!r}, is its answer, give the question as {key}.prompt."
        )
    return ClassFolders(folder, files)
