"""Samples made of files with one stem, such as a.jpg and a.txt, in a folder or a tar shard."""

import os
import re
from abc import ABC, abstractmethod
from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from tiletune.config.schema import SourceConfig
from tiletune.data.conversation import MAX_ROW_BYTES, Excerpt, ImageRef, RowProblem
from tiletune.data.files.line_index import TOO_LARGE
from tiletune.data.files.suffixes import IMAGE_SUFFIXES, suffix_of, without_originals
from tiletune.data.files.unpack import ENCODING_REMEDY, encoding_of, version_of
from tiletune.data.formats.cells import as_items, parse_json
from tiletune.errors import UserError, count
from tiletune.migrations.files_v1 import image_suffixes

RECORDINGS = {
    **dict.fromkeys((".mp4", ".mkv", ".mov", ".avi", ".webm"), "video"),
    **dict.fromkeys((".wav", ".flac", ".mp3", ".ogg", ".opus", ".m4a"), "audio"),
}
TEXT_SUFFIXES = (".txt", ".json", ".cls")
# Tesseract and Kraken keep the text of a.png, a.bin.png or a.nrm.png in a.gt.txt.
_OCR_SUFFIX = re.compile(r"\.(gt\.txt|(bin|nrm)\.png)$", re.IGNORECASE)


def natural_order(path: Path | str) -> list[str | int]:
    """Puts part-2 before part-10."""
    pieces = re.split(r"([0-9]+)", str(path))
    return [*(int(piece) if i % 2 else piece for i, piece in enumerate(pieces))]


class SameNameTable(ABC):
    """Holds the names of each sample's files, and none of their content."""

    def __init__(self, config: SourceConfig, needs_text: bool) -> None:
        self._encoding, self._needs_text = config.encoding, needs_text
        self._image_suffixes = image_suffixes(config.has_version_1_files)
        self._samples: list[str] = []  # names, joined by NUL
        self._blank: dict[str, Any] = {}

    def __len__(self) -> int:
        return len(self._samples)

    def rows(self, start: int, stop: int) -> Iterator[Any]:
        for index in range(start, stop):
            names = self._samples[index].split("\0")
            try:
                yield self._row(names, self._locate(index, names))
            except RowProblem as problem:
                yield RowProblem(f"sample {names[0]:.200} is unusable: {problem}")
            except OSError as error:
                raise UserError(
                    f"Cannot read {error.filename} any more: {error.strerror}."
                ) from error

    @abstractmethod
    def _locate(self, index: int, names: list[str]) -> list[Excerpt]:
        """The byte range of each of these files."""

    def _row(self, names: list[str], contents: list[Excerpt]) -> dict[str, Any]:
        images: dict[str, ImageRef] = {}
        texts: dict[str, str] = {}
        row, shown = dict(self._blank), self._images_among(names)
        for name, content in zip(names, contents, strict=True):
            suffix = suffix_of(name)
            if not 0 <= content.size <= MAX_ROW_BYTES:
                raise RowProblem(TOO_LARGE if content.size > 0 else "it is a link. Store the file")
            if suffix in texts or name in images:
                raise RowProblem(f"it has two {suffix} files. Give each sample a name of its own")
            if name in shown:
                images[name] = member_image(name, content)
            elif suffix in self._image_suffixes:
                row[suffix] = None  # to be listed among the ignored columns
            elif suffix in TEXT_SUFFIXES:
                texts[suffix] = self._text(content.read())
            else:
                row[RECORDINGS.get(suffix, suffix or name)] = name
        fields = parse_json(texts.get(".json", "{}"))
        row |= fields if isinstance(fields, dict) else {"messages": fields}
        for suffix, column in ((".txt", "caption"), (".cls", "label")):
            if suffix in texts:
                row = _with_column(row, column, texts[suffix])
        if not texts and (self._needs_text or not images):
            raise RowProblem("it has no .txt file of the same name. Add one, or remove the image")
        if not images and ".json" not in texts and not row.keys() & RECORDINGS.values():
            raise RowProblem("it has no image of the same name. Add one, or remove the text")
        return _with_images(row, images)

    def _images_among(self, names: list[str]) -> list[str]:
        return without_originals(
            [name for name in names if suffix_of(name) in self._image_suffixes]
        )

    def _text(self, content: bytes) -> str:
        encoding = encoding_of(content, self._encoding)
        try:
            return re.sub(r"\r\n?", "\n", content.decode(encoding)).rstrip(" \t\n\x1a")
        except UnicodeError:
            raise RowProblem(f"its text is not {encoding}. {ENCODING_REMEDY}") from None


def member_image(name: str, content: Excerpt) -> ImageRef:
    return ImageRef(name, content if content.start else content.path, f"{name} {content.size}")


def _with_column(row: dict[str, Any], column: str, value: Any) -> dict[str, Any]:
    """Set a column. A differing .json field of that name is kept as json.<column>, for reports."""
    if row.get(column, value) != value:
        row[f"json.{column}"] = row[column]
    return row | {column: value}


def _with_images(row: dict[str, Any], images: dict[str, ImageRef]) -> dict[str, Any]:
    """Add the images column, in the order in which the .json lists them, if it does."""
    if not images:
        return row
    listed = as_items(row.pop("images", None)) or as_items(row.pop("image", None))
    spelled = {
        spelling: image
        for name, image in images.items()
        for spelling in (name, os.path.basename(name), os.path.basename(name).partition(".")[2])
    }
    named = [spelled.get(str(name)) for name in listed]
    if set(named) == set(images.values()):
        return row | {"images": named}
    if len(listed) > len(images):
        raise RowProblem(f"it lists {len(listed)} images and holds {len(images)}. Add the others")
    return row | {"images": [images[name] for name in sorted(images, key=natural_order)]}


def edited(path: Path) -> UserError:
    return UserError(f"{path} was edited during the run. Restore it to resume, or start a new run.")


def _by_stem(names: Sequence[str], has_ocr_names: bool = True) -> list[list[str]]:
    transcribed = {n[: -len(".gt.txt")] for n in names if n.lower().endswith(".gt.txt")}
    groups: dict[str, list[str]] = defaultdict(list)
    for name in names:
        stem = _OCR_SUFFIX.sub("", name)
        groups[stem if has_ocr_names and stem in transcribed else os.path.splitext(name)[0]] += [
            name
        ]
    return [*groups.values()]


def are_captioned(files: Sequence[Path] | Sequence[str]) -> bool:
    suffixes = ({*map(suffix_of, names)} for names in _by_stem([*map(str, files)]))
    return any(".txt" in found and not found.isdisjoint(IMAGE_SUFFIXES) for found in suffixes)


class CaptionFolder(SameNameTable):
    def __init__(self, folder: Path, files: Sequence[Path], config: SourceConfig) -> None:
        super().__init__(config, needs_text=True)
        self._folder = folder
        self._versions = array("q")
        known = (".txt", *self._image_suffixes, *RECORDINGS)
        relative = [file.relative_to(folder).as_posix() for file in files]
        self.passed_over = [name for name in relative if suffix_of(name) not in known]
        strays = []
        for names in _by_stem(
            [name for name in relative if suffix_of(name) in known], not config.has_version_1_files
        ):
            if all(suffix_of(name) == ".txt" for name in names):
                strays += names
            elif all(suffix_of(name) == ".pdf" for name in names):  # such as the dataset's paper
                self.passed_over += names
            else:
                self._samples.append("\0".join(names))
                self._versions.append(self._text_stamp(names))
        # Texts without an image may be notes, or captions whose images are lost. An empty column
        # gets them listed among the ignored columns.
        if strays:
            self._blank[f"{count(len(strays), 'text')} with no image (first: {strays[0]})"] = None

    def _text_stamp(self, names: list[str]) -> int:
        return next((version_of(self._folder / n) for n in names if suffix_of(n) == ".txt"), 0)

    def _locate(self, index: int, names: list[str]) -> list[Excerpt]:
        paths = [self._folder / name for name in names]
        if self._text_stamp(names) != self._versions[index]:
            raise edited(next(path for path in paths if suffix_of(path.name) == ".txt"))
        if len(self._images_among(names)) > 1:
            raise RowProblem("two images have its name. Remove or rename one")
        if not all(path.is_file() for path in paths):
            raise RowProblem("its file is missing. Restore it")
        return [Excerpt(str(path), 0, path.stat().st_size) for path in paths]
