"""Tar files, read in place: WebDataset's shards, or images alone."""

import json
import os
import re
import shutil
import tarfile
from array import array
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import BinaryIO, NamedTuple

from tiletune.config.schema import SourceConfig
from tiletune.data.conversation import Excerpt
from tiletune.data.files.image_list import PackedImages, is_image
from tiletune.data.files.same_name import TEXT_SUFFIXES, SameNameTable, edited, member_image
from tiletune.data.files.suffixes import suffix_of
from tiletune.data.files.unpack import converted, damaged, unpacked, version_of

_NOTES = re.compile(r"readme|licen[cs]e", re.IGNORECASE)


class _Member(NamedTuple):
    name: str
    start: int
    size: int  # -1 for a link
    archive: int  # which of several joined archives holds it


def open_tar(path: Path, config: SourceConfig, needs_text: bool) -> "TarShard | PackedImages":
    tar, is_version_1 = _uncompressed(path), config.has_version_1_files
    members = [
        member
        for member in _indexed(tar, path, first_only=is_version_1)
        if not os.path.basename(member.name).startswith((".", "__"))
    ]
    samples = _samples(members)
    if not (needs_text or is_version_1):
        contents = {member: Excerpt(str(tar), member.start, member.size) for member in members}
        images = {m: at for m, at in contents.items() if m.size >= 0 and is_image(m.name, at)}
        texts = {member for member in members if suffix_of(member.name) in TEXT_SUFFIXES}
        if images and not any(images.keys() & own and texts.intersection(own) for own in samples):
            others = [member.name for member in members if member not in images]
            return PackedImages([member_image(m.name, at) for m, at in images.items()], others)
    return TarShard(tar, samples, config, needs_text or is_version_1)


def _samples(members: list[_Member]) -> list[list[_Member]]:
    """A sample is the members of one archive whose names agree up to the first dot."""
    samples: dict[tuple[int, str, str], list[_Member]] = defaultdict(list)
    for member in members:
        folder, name = os.path.split(member.name)
        samples[member.archive, folder, name.partition(".")[0]].append(member)
    return [own for key, own in samples.items() if len(own) > 1 or not _NOTES.fullmatch(key[2])]


class TarShard(SameNameTable):
    def __init__(
        self, path: Path, samples: list[list[_Member]], config: SourceConfig, needs_text: bool
    ) -> None:
        super().__init__(config, needs_text)
        self._path, self._version = path, version_of(path)
        self._firsts, self._starts, self._sizes = array("q"), array("q"), array("q")
        for members in samples:
            self._samples.append("\0".join(member.name for member in members))
            self._firsts.append(len(self._starts))
            self._starts.extend(member.start for member in members)
            self._sizes.extend(member.size for member in members)

    def _locate(self, index: int, names: list[str]) -> list[Excerpt]:
        if version_of(self._path) != self._version:
            raise edited(self._path)
        members = range(self._firsts[index], self._firsts[index] + len(names))
        return [Excerpt(str(self._path), self._starts[i], self._sizes[i]) for i in members]


def _uncompressed(path: Path) -> Path:
    with unpacked(path) as (content, compressed):
        copy = partial(shutil.copyfileobj, content)
        return converted(path, "unpacked", copy) if compressed else path


def _indexed(path: Path, source: Path, first_only: bool) -> list[_Member]:
    """The tar file's members. The list is cached, so that only one rank scans the headers."""

    def write(target: BinaryIO) -> None:
        members = [
            _Member(
                m.name.removeprefix("./"),
                m.offset_data,
                m.size if m.isreg() and not m.sparse else -1,
                number,
            )
            for number, listed in enumerate(islice(_archives(path, source), first_only or None))
            for m in listed
            if not m.isdir()
        ]
        target.write(json.dumps(members).encode())

    index = converted(path, "members", write, part="first" if first_only else "")
    return [_Member(*member) for member in json.loads(index.read_bytes())]


def _archives(path: Path, source: Path) -> Iterator[list[tarfile.TarInfo]]:
    """The members of each archive, where `cat` has joined several.

    tarfile's ignore_zeros would also skip damaged headers.
    """
    end_mark = bytes(tarfile.BLOCKSIZE)
    with path.open("rb") as file:
        while True:
            try:
                with tarfile.open(fileobj=file, mode="r:") as archive:
                    members = archive.getmembers()
                    file.seek(archive.offset)
                # tarfile takes a damaged or missing header for the end of the archive.
                if file.read(len(end_mark)) != end_mark:
                    raise tarfile.ReadError("it has no end mark")
            except tarfile.TarError as error:
                raise damaged(source, error) from error
            yield members
            while (block := file.read(len(end_mark))) == end_mark:
                pass
            if not block.strip(b"\0"):
                return
            file.seek(-len(block), os.SEEK_CUR)
