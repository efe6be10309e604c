"""WebDataset's tar shards, read in place."""

import json
import os
import re
import shutil
import tarfile
from array import array
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import BinaryIO, NamedTuple

from tiletune.data.conversation import Excerpt
from tiletune.data.files.same_name import SameNameTable, edited, version_of
from tiletune.data.files.unpack import converted, damaged, unpacked

_NOTES = re.compile(r"readme|licen[cs]e", re.IGNORECASE)


def shards_or_rows(files: list[Path], shards: list[Path]) -> list[Path]:
    """Prefer other data files to tar files, which then only hold images.

    img2dataset's _stats.json and .parquet logs do not count as data files.
    """
    others = set(files).difference(shards)
    for shard in shards:
        if (log := shard.with_name(f"{shard.stem}_stats.json")) in others:
            others -= {log, shard.with_suffix(".parquet")}
    return [file for file in files if file in others] or shards


class TarShard(SameNameTable):
    """A sample is the members whose names agree up to the first dot."""

    def __init__(self, path: Path, encoding: str | None) -> None:
        super().__init__(encoding)
        self._path = _uncompressed(path)
        self._version = version_of(self._path)
        self._firsts, self._starts, self._sizes = array("q"), array("q"), array("q")
        samples: dict[tuple[str, str], list[_Member]] = defaultdict(list)
        for member in _indexed(self._path, path):
            folder, name = os.path.split(member.name)
            if not name.startswith((".", "__")):
                samples[folder, name.partition(".")[0]].append(member)
        for (_, stem), members in samples.items():
            if len(members) > 1 or not _NOTES.fullmatch(stem):
                self._samples.append("\0".join(member.name for member in members))
                self._firsts.append(len(self._starts))
                self._starts.extend(member.start for member in members)
                self._sizes.extend(member.size for member in members)

    def _locate(self, index: int, names: list[str]) -> list[Excerpt]:
        if version_of(self._path) != self._version:
            raise edited(self._path)
        members = range(self._firsts[index], self._firsts[index] + len(names))
        return [Excerpt(str(self._path), self._starts[i], self._sizes[i]) for i in members]


class _Member(NamedTuple):
    name: str
    start: int
    size: int  # -1 for a link


def _uncompressed(path: Path) -> Path:
    with unpacked(path) as (content, compressed):
        copy = partial(shutil.copyfileobj, content)
        return converted(path, "unpacked", copy) if compressed else path


def _indexed(path: Path, source: Path) -> list[_Member]:
    """The tar file's members. The list is cached, so that only one rank scans the headers."""

    def write(target: BinaryIO) -> None:
        target.write(json.dumps(_members(path, source)).encode())

    index = converted(path, "index", write)
    return [_Member(*member) for member in json.loads(index.read_bytes())]


def _members(path: Path, source: Path) -> list[_Member]:
    try:
        with tarfile.open(path, "r:") as archive:
            members = archive.getmembers()
            # tarfile takes a damaged or missing header for the end of the archive.
            if Excerpt(str(path), archive.offset, tarfile.BLOCKSIZE).read() != bytes(512):
                raise tarfile.ReadError("it has no end mark")
    except tarfile.TarError as error:
        raise damaged(source, error) from error
    return [
        _Member(
            m.name.removeprefix("./"), m.offset_data, m.size if m.isreg() and not m.sparse else -1
        )
        for m in members
        if not m.isdir()
    ]
