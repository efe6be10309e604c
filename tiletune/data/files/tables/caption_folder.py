"""A folder of images, each with a .txt of the same name."""

import os
from array import array
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from tiletune.data.files.tables.same_name import (
    RECORDINGS,
    SameNameTable,
    edited,
    suffix_of,
    version_of,
)
from tiletune.data.rows.conversation import Excerpt, RowProblem
from tiletune.data.rows.image_finder import IMAGE_SUFFIXES
from tiletune.errors import count


def are_captioned(files: Sequence[Path]) -> bool:
    texts = {os.path.splitext(file)[0] for file in files if suffix_of(file.name) == ".txt"}
    images = (file for file in files if suffix_of(file.name) in IMAGE_SUFFIXES)
    return any(os.path.splitext(image)[0] in texts for image in images)


class CaptionFolder(SameNameTable):
    def __init__(self, folder: Path, files: Sequence[Path], encoding: str | None) -> None:
        super().__init__(encoding)
        self._folder = folder
        self._versions = array("q")
        samples: dict[str, list[str]] = defaultdict(list)
        for file in files:
            name = file.relative_to(folder).as_posix()
            if suffix_of(name) in (".txt", *IMAGE_SUFFIXES, *RECORDINGS):
                samples[os.path.splitext(name)[0]].append(name)
        strays = []
        for names in samples.values():
            if all(suffix_of(name) == ".txt" for name in names):
                strays += names
            else:
                self._samples.append("\0".join(names))
                self._versions.append(self._text_stamp(names))
        # They may be notes, or captions whose images are lost. An empty column has them reported.
        if strays:
            self._blank[f"{count(len(strays), 'text')} with no image (first: {strays[0]})"] = None

    def _text_stamp(self, names: list[str]) -> int:
        return next((version_of(self._folder / n) for n in names if suffix_of(n) == ".txt"), 0)

    def _locate(self, index: int, names: list[str]) -> list[Excerpt]:
        paths = [self._folder / name for name in names]
        if self._text_stamp(names) != self._versions[index]:
            raise edited(paths[0].with_suffix(".txt"))
        if sum(suffix_of(name) in IMAGE_SUFFIXES for name in names) > 1:
            raise RowProblem("two images have its name. Remove or rename one")
        if not all(path.is_file() for path in paths):
            raise RowProblem("its file is missing. Restore it")
        return [Excerpt(str(path), 0, path.stat().st_size) for path in paths]
