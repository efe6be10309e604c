"""Images without annotations, in a folder or a glob or a tar file. Each image or page is a row."""

import glob
import os
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

from tiletune.config.schema import SourceConfig
from tiletune.data.conversation import ImageRef, RowProblem
from tiletune.data.files.discovery import in_split_folders, is_visible, tables_among, walk
from tiletune.data.files.image_file import Source, format_of
from tiletune.data.files.pages import page_of, pages_of, with_page
from tiletune.data.files.same_name import natural_order
from tiletune.data.files.suffixes import IMAGE_SUFFIXES, UNREADABLE_SUFFIXES, suffix_of
from tiletune.errors import UserError
from tiletune.migrations.files_v1 import image_suffixes


def is_image(name: str, source: Source) -> bool:
    """By its extension, or by its content if it has none, as scan and scan.001 do not."""
    if (suffix := suffix_of(name))[1:].isdigit() or not suffix:
        return format_of(source) is not None
    return suffix in IMAGE_SUFFIXES + UNREADABLE_SUFFIXES


class ImageList:
    def __init__(self, names: list[str], pages: Sequence[int], passed_over: list[str]) -> None:
        """`pages` is 0 for a file that is one image."""
        self._names, self._pages, self.passed_over = names, pages, passed_over
        self._starts = [0, *accumulate(count or 1 for count in pages)]

    def __len__(self) -> int:
        return self._starts[-1]

    def rows(self, start: int, stop: int) -> Iterator[Any]:
        for index in range(start, stop):
            file = bisect_right(self._starts, index) - 1
            page = index - self._starts[file] + 1 if self._pages[file] else None
            row = {"file_name": with_page(self._names[file], page)}
            yield row | ({"page": page} if page else {}) | self._more_columns(file, page)

    def _more_columns(self, file: int, page: int | None) -> dict[str, Any]:
        return {}


class PackedImages(ImageList):
    """The members of a tar file, which their names cannot locate."""

    def __init__(self, images: list[ImageRef], passed_over: list[str]) -> None:
        super().__init__([i.name for i in images], list(map(_page_count, images)), passed_over)
        self._images = images

    def _more_columns(self, file: int, page: int | None) -> dict[str, Any]:
        return {"images": [page_of(self._images[file], page)]}


def _page_count(image: ImageRef) -> int:
    try:
        return pages_of(image)[-1].page or 0
    except RowProblem:  # it stays one row, which fails in the same way when it is read
        return 0


def list_images(key: str, config: SourceConfig) -> tuple[Path, ImageList] | None:
    """With their folder. None if the path includes a data file, which is then read instead."""
    path = os.path.abspath(os.path.expanduser(config.path))
    if os.path.isdir(path):
        files = walk(Path(path), is_visible)
    else:
        names = [path] if os.path.isfile(path) else glob.glob(path, recursive=True)
        files = sorted((Path(name) for name in names if not os.path.isdir(name)), key=natural_order)
    if tables_among(files, config):
        return None
    if config.has_version_1_files:
        suffixes = (*image_suffixes(is_version_1=True), *UNREADABLE_SUFFIXES, ".pdf")
        images = [file for file in files if suffix_of(file.name) in suffixes]
    else:
        images = [file for file in files if is_image(file.name, str(file))]
    if os.path.isdir(path) and not images:
        raise UserError(f"{path} holds no image and no data file. Give another data.path.")
    if not images:
        return None
    folder = Path(path if os.path.isdir(path) else os.path.commonpath([i.parent for i in images]))
    others = [os.path.relpath(f, folder) for f in sorted({*files} - {*images}, key=natural_order)]
    if config.split:
        images = in_split_folders(key, config.split, folder, images)
    pages = [
        0 if config.has_version_1_files else _page_count(ImageRef(image.name, str(image)))
        for image in images
    ]
    return folder, ImageList([str(image.relative_to(folder)) for image in images], pages, others)
