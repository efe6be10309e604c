"""Resolves an image cell (a path, URL, data URI, id or bytes) to a file or its bytes."""

import base64
import http.client
import os
import re
import stat
import time
import unicodedata
import urllib.parse
import urllib.request
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import xxhash

from tiletune.data.conversation import MAX_ROW_BYTES, ImageRef, RowProblem
from tiletune.data.files.pages import page_of, pages_of, split_page
from tiletune.data.files.suffixes import IMAGE_SUFFIXES, without_originals
from tiletune.data.files.unpack import cached_file
from tiletune.data.formats.cells import as_items, is_empty
from tiletune.migrations.files_v1 import image_suffixes

_LABEL_STUDIO_PREFIX = re.compile(r"/data/(upload/\d+/|local-files/\?d=)")
_SCHEME = re.compile(r"(data:|zip://|https?://)", re.IGNORECASE)
_BASE64_STARTS = ("/9j/", "iVBORw0KGg", "R0lGOD", "UklGR", "JVBERi0")  # JPEG, PNG, GIF, WebP, PDF
_SILENCE_SECONDS = 15
_DOWNLOAD_SECONDS = 120
_open_zip = lru_cache(maxsize=32)(zipfile.ZipFile)


@dataclass(frozen=True)
class ImageFinder:
    roots: tuple[str, ...]  # each ends with a separator
    allow_urls: bool
    key: str  # the prefix of this dataset's config keys
    is_version_1: bool = False

    def find(self, cell: Any) -> ImageRef:
        if isinstance(cell, str) and "#page=" in cell and not self.is_version_1:
            name, page = split_page(cell.strip())
            if page is not None and not self._existing(cell, (cell,)):
                return page_of(self.find(name), page)
        if isinstance(cell, dict):
            fields = {key.lower(): value for key, value in cell.items()}
            cell = fields.get("bytes") or fields.get("path") or fields.get("url")
            if isinstance(cell, str):
                return _from_base64(cell) if fields.get("bytes") else self.find(cell)
        if isinstance(cell, bytes):
            return _embedded(cell)
        if isinstance(cell, ImageRef):
            return cell
        cell = str(cell) if type(cell) is int else cell  # an id
        if not isinstance(cell, str):
            raise RowProblem(f"an image is {cell!r:.60}. Give a path, a data URI or a file's bytes")
        if not (scheme := ":" in cell and _SCHEME.match(cell)):
            return self._existing(cell, (cell,)) or self._fallback(cell)
        if scheme[0].lower() == "data:":
            return _from_base64(urllib.parse.unquote(cell.partition(",")[2]))
        if scheme[0].lower() == "zip://":
            return _from_archive(cell)
        if not self.allow_urls:
            raise RowProblem(f"image {cell:.200} is a URL. Set data.allow_urls=true to download it")
        path = cached_file(cell, "", lambda file: file.writelines(_download(cell)))
        return ImageRef(cell, str(path), f"{cell} {path.stat().st_size}")

    def pages(self, images: Iterable[ImageRef]) -> list[ImageRef]:
        return [page for i in images for page in ([i] if self.is_version_1 else pages_of(i))]

    def find_local(self, cell: Any) -> ImageRef | None:
        """Like `find`, but None if the image is missing or would need a download."""
        try:
            if isinstance(cell, str) and not cell.startswith(("data:", *_BASE64_STARTS)):
                name, page = (cell, None) if self.is_version_1 else split_page(cell)
                return (file := self._existing(name, (name,))) and page_of(file, page)
            return replace(self, allow_urls=False).find(cell)
        except RowProblem:
            return None

    def _existing(self, name: str, spellings: Iterable[str]) -> ImageRef | None:
        for spelling in spellings:
            for root in self.roots:
                path = spelling if spelling[:1] == "/" else root + spelling
                try:
                    status = os.stat(path)
                except (OSError, ValueError):
                    continue
                if not stat.S_ISREG(status.st_mode) or not status.st_size:
                    raise RowProblem(f"image {path} is empty or not a file")
                portable = name.rpartition("/")[2] if name[:1] == "/" else name
                return ImageRef(path, path, f"{portable} {status.st_size}")
        return None

    def _by_id(self, name: str) -> ImageRef | None:
        suffixes = image_suffixes(self.is_version_1)
        names = (name.strip() + s for suffix in suffixes for s in (suffix, suffix.upper()))
        # By lowercased path, as some file systems find one file under both spellings.
        found = {i.name.lower(): i for full in names if (i := self._existing(full, [full]))}
        if len(paths := without_originals([*found])) > 1:
            raise RowProblem(f"image {name:.200} is the name of several files. Add its extension")
        return found[paths[0]] if paths else None

    def _fallback(self, name: str) -> ImageRef:
        """Try other spellings, base64 and ids for a name that is no file. Raises if all fail."""
        if image := self._existing(name, _spellings(name)):
            return image
        if name.startswith(_BASE64_STARTS):
            return _from_base64(name)
        if not looks_like_image(name) and (image := self._by_id(name)):
            return image
        subject, key = f"image {name:.200}", f"{self.key}.image_root"
        if _LABEL_STUDIO_PREFIX.match(name):
            root = "the project's folder of uploads, or to the root of its local files"
            raise RowProblem(f"{subject} is on Label Studio's server. Set {key} to {root}")
        if re.match(r"/|[a-zA-Z]:[\\/]", name):
            raise RowProblem(f"{subject} is missing. If the data moved, make its paths relative")
        missing = f"{subject} is missing from {self.roots[0]}"
        # Only suggested: a file of the same name in another folder may be another picture.
        for guess in (f"{self.roots[0]}images", os.path.dirname(self.roots[0][:-1]), os.getcwd()):
            path = os.path.join(guess, name.replace("\\", "/"))
            if any(os.path.isfile(path + suffix) for suffix in ("", ".jpg", ".png")):
                raise RowProblem(f"{missing}. Did you mean {key}={guess}?")
        raise RowProblem(f"{missing}. If the images are elsewhere, set {key}")


def holds_no_image(cell: Any) -> bool:
    return not any(cell.values()) if isinstance(cell, dict) else is_empty(cell)


def image_cells(cell: Any) -> list[tuple[str | None, Any]]:
    """Each image of a cell, and the tag that stands for it if the cell maps tags to images."""
    if type(cell) is str and cell[:1].isalnum():
        return [(None, cell)]
    cells: list[tuple[str | None, Any]] = []
    for item in as_items(cell):
        if isinstance(item, dict) and item and all(str(tag).startswith("<") for tag in item):
            cells += ((tag, image) for tag, image in item.items() if not holds_no_image(image))
        elif not holds_no_image(item):
            cells.append((None, item))
    return cells


def looks_like_image(cell: Any) -> bool:
    if isinstance(cell, dict):
        cell = cell.get("bytes") or cell.get("path") or cell.get("url")
    if not isinstance(cell, str):
        return isinstance(cell, bytes)
    if "." not in cell and len(cell) <= 64:
        return False
    if cell.startswith("data:image/") or (len(cell) > 64 and cell.startswith(_BASE64_STARTS)):
        return True
    name = cell.partition("?")[0] if cell.startswith("http") else cell.rstrip()
    name = name.partition("#page=")[0]
    return len(name) < 305 and "\n" not in name and name.lower().endswith(IMAGE_SUFFIXES)


def _spellings(name: str) -> Iterator[str]:
    """Other spellings of a path, as Windows, macOS, a file URL or Label Studio may need."""
    plain = name.strip().replace("\\", "/")
    if prefix := re.match("file://", plain) or _LABEL_STUDIO_PREFIX.match(plain):
        plain = urllib.parse.unquote(plain[prefix.end() :])
    plain = os.path.expanduser(plain) if plain.startswith("~/") else plain
    forms = (plain, unicodedata.normalize("NFC", plain), unicodedata.normalize("NFD", plain))
    # Where the locale is not UTF-8, the names on disk usually still are.
    on_disk = (os.fsdecode(form.encode(errors="replace")) for form in forms)
    yield from (form for form in dict.fromkeys(on_disk) if form != name)


def _embedded(content: bytes) -> ImageRef:
    if not 0 < len(content) <= MAX_ROW_BYTES:
        raise RowProblem(f"an embedded image is empty or over {MAX_ROW_BYTES >> 20} MiB")
    return ImageRef("embedded in the row", content, xxhash.xxh3_64_hexdigest(content))


def _from_base64(text: str) -> ImageRef:
    try:
        return _embedded(base64.b64decode(text + "==", altchars=b"-_"))
    except ValueError:
        raise RowProblem("an embedded image is not valid base64. Encode it again") from None


def _from_archive(address: str) -> ImageRef:
    """zip://NAME::ARCHIVE is how `datasets` points into a zipped imagefolder."""
    name, _, path = address[len("zip://") :].partition("::")
    try:
        with _open_zip(path).open(name) as file:
            return _embedded(file.read(MAX_ROW_BYTES + 1))._replace(name=address)
    except (OSError, KeyError, ValueError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise RowProblem(f"cannot read image {address:.300}: {error}") from None


def _download(url: str) -> Iterator[bytes]:
    deadline = time.monotonic() + _DOWNLOAD_SECONDS
    size = 0
    try:
        address = urllib.parse.quote(url.strip(), safe="%/:?#[]@!$&'()*+,;=")
        request = urllib.request.Request(address, headers={"User-Agent": "tiletune"})
        with urllib.request.urlopen(request, timeout=_SILENCE_SECONDS) as response:
            if response.headers.get_content_type() == "text/html":
                raise ValueError("the server sent a web page")
            while chunk := response.read1(2**16):
                size += len(chunk)
                if size + (response.length or 0) > MAX_ROW_BYTES:
                    raise ValueError(f"it is over the limit of {MAX_ROW_BYTES >> 20} MiB")
                if time.monotonic() > deadline:
                    raise ValueError(f"it takes over {_DOWNLOAD_SECONDS} s")
                yield chunk
            if response.length or not size:
                raise ValueError("the server stopped before the end")
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise RowProblem(f"cannot download image {url:.200}: {error}") from None
