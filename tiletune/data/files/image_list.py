"""A dataset of images without annotations: a folder, a glob's matches or one file."""

import glob
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from tiletune.config.schema import SourceConfig
from tiletune.data.files.discovery import holds_rows, in_split_folders, walk
from tiletune.data.files.same_name import natural_order, suffix_of
from tiletune.data.formats.image_finder import IMAGE_SUFFIXES
from tiletune.errors import UserError

# Unsupported image formats. They become bad rows, so that none is skipped silently.
_UNREADABLE = (".heic", ".heif", ".pdf", ".svg", ".jxl", ".dng")


@dataclass(frozen=True)
class ImageList:
    folder: Path
    names: list[str]

    @classmethod
    def at(cls, key: str, config: SourceConfig) -> Self | None:
        """None if the path includes a data file, which is then read instead."""
        path = os.path.abspath(os.path.expanduser(config.path))
        if os.path.isdir(path):
            files = walk(Path(path), lambda name: not os.path.basename(name).startswith("."))
        else:
            names = [path] if os.path.isfile(path) else glob.glob(path, recursive=True)
            files = sorted(map(Path, names), key=natural_order)
        if any(holds_rows(str(file)) for file in files):
            return None
        images = [file for file in files if suffix_of(file.name) in IMAGE_SUFFIXES + _UNREADABLE]
        if os.path.isdir(path) and not images:
            raise UserError(f"{path} holds no image and no data file. Give another data.path.")
        if not images:
            return None
        folder = path if os.path.isdir(path) else os.path.commonpath([i.parent for i in images])
        if config.split:
            images = in_split_folders(key, config.split, Path(folder), images)
        return cls(Path(folder), [str(image.relative_to(folder)) for image in images])

    def __len__(self) -> int:
        return len(self.names)

    def rows(self, start: int, stop: int) -> Iterator[Any]:
        return ({"file_name": name} for name in self.names[start:stop])
