"""COCO's layout, in which each annotation is a row and points to its image by id."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tiletune.data.files.tables.line_index import TextTable
from tiletune.data.rows.conversation import RowProblem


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

    def number(self, index: int) -> int:
        return index + 1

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
