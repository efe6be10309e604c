"""A sample that is several files of one name, such as a.jpg and a.txt, in a folder or a shard."""

import os
import re
import tarfile
from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from tiletune.data.files.text_table import TOO_LARGE
from tiletune.data.files.unpacking import ENCODING_REMEDY, as_uncompressed, encoding_of
from tiletune.data.rows.cells import as_items
from tiletune.data.rows.conversation import MAX_ROW_BYTES, Excerpt, ImageRef, RowProblem
from tiletune.data.rows.image_finder import IMAGE_SUFFIXES
from tiletune.data.rows.json_text import parse_json
from tiletune.errors import UserError, count

_RECORDINGS = {
    **dict.fromkeys((".mp4", ".mkv", ".mov", ".avi", ".webm"), "video"),
    **dict.fromkeys((".wav", ".flac", ".mp3", ".ogg", ".opus", ".m4a"), "audio"),
}
_TEXT_SUFFIXES = (".txt", ".json", ".cls")
_NOTES = re.compile(r"readme|licen[cs]e", re.IGNORECASE)


def _suffix(name: str) -> str:
    return os.path.splitext(name)[1].lower()


def natural_order(path: Path | str) -> list[str | int]:
    """Puts part-2 before part-10."""
    pieces = re.split(r"([0-9]+)", str(path))
    return [*(int(piece) if i % 2 else piece for i, piece in enumerate(pieces))]


class _Samples:
    """Holds the names of each sample's files, and none of their content."""

    def __init__(self, encoding: str | None) -> None:
        self._encoding = encoding
        self._samples: list[str] = []  # names, joined by NUL
        self._blank: dict[str, Any] = {}

    def __len__(self) -> int:
        return len(self._samples)

    def number(self, index: int) -> int:
        return index + 1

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

    def _locate(self, index: int, names: list[str]) -> list[Excerpt]:
        raise NotImplementedError

    def _row(self, names: list[str], contents: list[Excerpt]) -> dict[str, Any]:
        images: dict[str, ImageRef] = {}
        texts: dict[str, str] = {}
        row = dict(self._blank)
        for name, content in zip(names, contents, strict=True):
            suffix = _suffix(name)
            if not 0 <= content.size <= MAX_ROW_BYTES:
                raise RowProblem(TOO_LARGE if content.size > 0 else "it is a link. Store the file")
            if suffix in texts or name in images:
                raise RowProblem(f"it has two {suffix} files. Give each sample a name of its own")
            if suffix in IMAGE_SUFFIXES:
                source = content if content.start else content.path
                images[name] = ImageRef(name, source, f"{name} {content.size}")
            elif suffix in _TEXT_SUFFIXES:
                texts[suffix] = self._text(content.read())
            else:
                row[_RECORDINGS.get(suffix, suffix or name)] = name
        fields = parse_json(texts.get(".json", "{}"))
        row |= fields if isinstance(fields, dict) else {"messages": fields}
        for suffix, column in ((".txt", "caption"), (".cls", "label")):
            if suffix in texts:
                row = _with_column(row, column, texts[suffix])
        if not texts:
            raise RowProblem("it has no .txt file of the same name. Add one, or remove the image")
        if not images and ".json" not in texts and not row.keys() & _RECORDINGS.values():
            raise RowProblem("it has no image of the same name. Add one, or remove the text")
        return _with_images(row, images)

    def _text(self, content: bytes) -> str:
        encoding = encoding_of(content, self._encoding)
        try:
            return re.sub(r"\r\n?", "\n", content.decode(encoding)).rstrip("\n\x1a")
        except UnicodeError:
            raise RowProblem(f"its text is not {encoding}. {ENCODING_REMEDY}") from None


def _with_column(row: dict[str, Any], column: str, value: Any) -> dict[str, Any]:
    """A field of the .json that has the same name stays in sight, as one that is ignored."""
    if row.get(column, value) != value:
        row[f"json.{column}"] = row[column]
    return row | {column: value}


def _with_images(row: dict[str, Any], images: dict[str, ImageRef]) -> dict[str, Any]:
    """In the order in which the .json names them, if it does."""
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


def _version(path: Path) -> int:
    status = path.stat()
    return status.st_mtime_ns ^ status.st_size


def _edited(path: Path) -> UserError:
    return UserError(f"{path} was edited during the run. Restore it to resume, or start a new run.")


class CaptionFolder(_Samples):
    """Images, each with a .txt of the same name."""

    def __init__(self, folder: Path, files: Sequence[Path], encoding: str | None) -> None:
        super().__init__(encoding)
        self._folder = folder
        self._versions = array("q")
        samples: dict[str, list[str]] = defaultdict(list)
        for file in files:
            name = file.relative_to(folder).as_posix()
            if _suffix(name) in (".txt", *IMAGE_SUFFIXES, *_RECORDINGS):
                samples[os.path.splitext(name)[0]].append(name)
        strays = []
        for names in samples.values():
            if all(_suffix(name) == ".txt" for name in names):
                strays += names
            else:
                self._samples.append("\0".join(names))
                self._versions.append(self._text_version(names))
        # They may be notes, or captions whose images are lost. An empty column has them reported.
        if strays:
            self._blank[f"{count(len(strays), 'text')} with no image (first: {strays[0]})"] = None

    def _text_version(self, names: list[str]) -> int:
        return next((_version(self._folder / n) for n in names if _suffix(n) == ".txt"), 0)

    def _locate(self, index: int, names: list[str]) -> list[Excerpt]:
        paths = [self._folder / name for name in names]
        if self._text_version(names) != self._versions[index]:
            raise _edited(paths[0].with_suffix(".txt"))
        if sum(_suffix(name) in IMAGE_SUFFIXES for name in names) > 1:
            raise RowProblem("two images have its name. Remove or rename one")
        if not all(path.is_file() for path in paths):
            raise RowProblem("its file is missing. Restore it")
        return [Excerpt(str(path), 0, path.stat().st_size) for path in paths]


class TarShard(_Samples):
    """WebDataset's format: a sample is the members whose names agree up to the first dot."""

    def __init__(self, path: Path, encoding: str | None) -> None:
        super().__init__(encoding)
        self._path = as_uncompressed(path)
        self._version = _version(self._path)
        self._firsts, self._starts, self._sizes = array("q"), array("q"), array("q")
        samples: dict[tuple[str, str], list[tarfile.TarInfo]] = defaultdict(list)
        for member in _members(self._path, path):
            folder, name = os.path.split(member.name)
            if not member.isdir() and not name.startswith((".", "__")):
                samples[folder, name.partition(".")[0]].append(member)
        for (_, stem), members in samples.items():
            if len(members) > 1 or not _NOTES.fullmatch(stem):
                self._samples.append("\0".join(m.name.removeprefix("./") for m in members))
                self._firsts.append(len(self._starts))
                self._starts.extend(member.offset_data for member in members)
                self._sizes.extend(m.size if m.isreg() and not m.sparse else -1 for m in members)

    def _locate(self, index: int, names: list[str]) -> list[Excerpt]:
        if _version(self._path) != self._version:
            raise _edited(self._path)
        members = range(self._firsts[index], self._firsts[index] + len(names))
        return [Excerpt(str(self._path), self._starts[i], self._sizes[i]) for i in members]


def _members(path: Path, source: Path) -> list[tarfile.TarInfo]:
    try:
        with tarfile.open(path, "r:") as archive:
            members = archive.getmembers()
            # tarfile takes a damaged or missing header for the end of the archive.
            if Excerpt(str(path), archive.offset, tarfile.BLOCKSIZE).read() != bytes(512):
                raise tarfile.ReadError("it has no end mark")
    except tarfile.TarError as error:
        raise UserError(
            f"{source} is damaged or cut short ({error}). Copy or download it again."
        ) from error
    return members
