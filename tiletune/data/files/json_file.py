"""JSON files: a row per line, a list of rows, rows keyed by id, indented rows, or COCO's layout."""

import json
import json.scanner
import mmap
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from tiletune.data.conversation import RowProblem
from tiletune.data.files.csv_file import HeaderCheck
from tiletune.data.files.line_index import TextTable, lines
from tiletune.data.formats.cells import TOO_DEEP, parse_json, reason_of
from tiletune.data.formats.image_finder import looks_like_image
from tiletune.errors import UserError

_ROW_KEYS = {"data", "rows", "records", "items", "examples", "samples", "annotations", "train"}
_KEYS_CHECKED = 100
_BLANK = " \t\r\n\x1a\ufeff".encode()
_CONTENT = re.compile(f"[^,{_BLANK.decode('latin-1')}]")
_LAST_COMMA = re.compile(r"\s*,(?=\s*\])")
_KEY = re.compile(r'\s*[{,]\s*("(?:[^"\\]|\\.)*")\s*:\s*')
_OBJECT_END = re.compile(r"\s*\}")
_ROW = json.JSONDecoder(parse_int=len, strict=False)


class _Indexer(json.JSONDecoder):
    """The standard JSON parser, changed to return each outermost list as a table of offsets.

    Streaming parsers give no offsets, refuse NaN and turn 1e-05 into 0.00001.
    """

    def __init__(self, path: Path) -> None:
        super().__init__(parse_int=len, strict=False)
        self._path, self._parse_list = path, vars(self)["parse_array"]
        self.table = TextTable(path, parse_json)  # of the list that was parsed last
        self.parse_array = self._index_list
        self.scan_once = vars(json.scanner)["py_make_scanner"](self)

    def _index_list(
        self, position: tuple[str, int], _: Any, *options: Any
    ) -> tuple[TextTable, int]:
        self.table = TextTable(self._path, parse_json)
        return self.table, self._parse_list(position, self.index_row, *options)[1]

    def index_row(self, text: str, start: int) -> tuple[None, int]:
        end = _ROW.raw_decode(text, start)[1]
        self.table.add(len(self.table) + 1, start, text[start:end].encode("latin-1"))
        return None, comma.end() if (comma := _LAST_COMMA.match(text, end)) else end


def open_json(
    path: Path, name: str, header_problem: HeaderCheck, *, one_document: bool
) -> dict[str, TextTable]:
    """The file's lists by key, if it is one object that holds rows. Otherwise its rows, as "data".

    The content decides how rows are laid out, since .json and .jsonl are often mixed up.
    """
    table = TextTable(path, parse_json)
    with path.open("rb") as file:
        rows = ((n, *line) for n, line in enumerate(lines(file), 1) if line[1].lstrip(_BLANK))
        for row in islice(rows, 2):
            table.add(*row)
        if len(table) == 1 or (table and isinstance(next(table.rows(0, 1)), RowProblem)):
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
                text = str(content, "latin-1")  # one character per byte, so offsets are in bytes
            if keyed := _index_keyed(text, path, header_problem):
                return {"data": keyed}
            if lists := _index_text(text, path, name, one_document):
                return lists
        for row in rows:
            table.add(*row)
    return {"data": table}


def _index_keyed(text: str, path: Path, header_problem: HeaderCheck) -> TextTable | None:
    """For one object that maps ids to rows, or the names of images to their texts."""
    table, keys = TextTable(path, _keyed_row), []
    end = found.start() if (found := _CONTENT.search(text)) else 0
    with suppress(json.JSONDecodeError, RecursionError):
        while member := _KEY.match(text, end):
            keys.append(key := _ROW.decode(member[1]))
            if not text.startswith("{", member.end()) and not looks_like_image(key):
                return None
            end = _ROW.raw_decode(text, member.end())[1]
            table.add(len(keys), member.start(1), text[member.start(1) : end].encode("latin-1"))
        is_whole = (last := _OBJECT_END.match(text, end)) and not _CONTENT.search(text, last.end())
        # One row's cells may all be objects too, but its keys are then the names of columns.
        if is_whole and header_problem(keys[:_KEYS_CHECKED]):
            return table
    return None


def _keyed_row(text: str) -> dict[str, Any]:
    [(key, row)] = parse_json(f"{{{text}}}").items()
    row = row if isinstance(row, dict) else {"caption": row}
    column = "file_name" if looks_like_image(key) else "id"
    return {column if row.get(column, key) == key else "key": key, **row}


def _index_text(text: str, path: Path, name: str, one_document: bool) -> dict[str, TextTable]:
    """Index one JSON document. Empty if the file turns out to be JSONL with a bad first line."""
    indexer, found = _Indexer(path), _CONTENT.search(text)
    try:
        document, end = indexer.raw_decode(text, start := found.start() if found else 0)
        one_document = one_document or text.find("\n", start, end) >= 0
        following = _CONTENT.search(text, end)
        if isinstance(document, TextTable):
            if following:
                raise json.JSONDecodeError("More follows the list", text, following.start())
            return {"data": document}
        members = document.items() if isinstance(document, dict) else ()
        lists = {key.lower(): value for key, value in members if isinstance(value, TextTable)}
        holds_rows = _ROW_KEYS & lists.keys() and not {"messages", "conversations"} & lists.keys()
        if holds_rows and one_document and not following:
            return lists
        indexer = _Indexer(path)
        while found:
            found = _CONTENT.search(text, indexer.index_row(text, found.start())[1])
        return {"data": indexer.table}
    except json.JSONDecodeError as error:
        problem = f"bad JSON: {reason_of(error)}, on line {error.lineno}"
    except RecursionError:
        problem = TOO_DEEP
    if one_document:
        raise UserError(
            f"{name}:{len(indexer.table) + 1}: {problem}. The rows after it cannot be told apart, "
            "so it has to be repaired. If each line is a row, call the file .jsonl."
        )
    return {}


def image_folders(path: Path) -> list[Path]:
    """COCO keeps the images of annotations/captions_val2017.json in val2017/."""
    named = re.fullmatch(r"captions_(\w+)\.json.*", path.name)
    folders = [path.parent / named[1], path.parent.parent / named[1]] if named else []
    return [folder for folder in folders if folder.is_dir()]


class CocoTable:
    def __init__(self, images: TextTable, annotations: TextTable) -> None:
        self._annotations = annotations
        self._names: dict[str, Any] = {}
        for image in images.rows(0, len(images)):
            if isinstance(image, dict):
                key, name = str(image.get("id")), image.get("file_name")
                self._names[key] = name if self._names.get(key, name) == name else None

    def __len__(self) -> int:
        return len(self._annotations)

    def rows(self, start: int, stop: int) -> Iterator[Any]:
        return map(self._joined, self._annotations.rows(start, stop))

    def _joined(self, row: Any) -> Any:
        if not isinstance(row, dict):
            return row
        if "bbox" in row and not {"caption", "answer"} & row.keys():
            return RowProblem("it is an object's outline, with no caption. Give captions_*.json")
        key = str(row.pop("image_id", None))
        if not self._names.get(key):
            return RowProblem(
                f'image_id {key:.60} has no file_name under "images", or several. Give it one'
            )
        return {"file_name": self._names[key], **row}
