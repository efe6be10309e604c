"""From an image file, or a page of a document, to upright RGB pixels."""

import io
import itertools
import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeVar

import numpy as np
import xxhash
from PIL import ExifTags, Image, ImageOps

from tiletune.data.conversation import (
    MAX_PAGES,
    MAX_PIXELS,
    Excerpt,
    ImageRef,
    RowProblem,
    UnreadableFile,
)
from tiletune.data.files import pdf_file
from tiletune.data.files.unpack import version_of
from tiletune.data.image_fit import fitted_size, square_edge
from tiletune.data.sample import Canvas

Source = str | bytes | Excerpt
_Value = TypeVar("_Value")

# Pillow reads more formats, but runs external programs for some of them.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "PPM")

_LARGEST_TRAILER = 2**18  # bytes searched for EXIF: four times the most that a JPEG holds
_REMEMBERED_FILES = 256
_ABOVE_ANY_CANVAS = 2**15  # px
_SENSOR_BITS = (8, 10, 12, 14, 16)
_THUMBNAIL_OR_MASK = 0b101  # bits of a TIFF's NewSubfileType

# Pillow's own limit is below a phone's full resolution. Ours is an error, so its warning is noise.
Image.MAX_IMAGE_PIXELS = MAX_PIXELS
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


@dataclass(frozen=True)
class DecodeOptions:
    pdf_dpi: float | None = None  # by default, enough for `canvas`
    canvas: Callable[[int, int], Canvas] | None = None  # the model's, for a width and a height
    is_version_1: bool = False  # see migrations/files_v1.py
    highest_default_dpi: float = math.inf
    image_fit: str | None = None  # one that makes the image square before the model's processing


class _Frame(NamedTuple):
    number: int
    size: tuple[int, int]


_FOR_VIEWING = DecodeOptions(pdf_dpi=100)


def upright_size(reference: ImageRef, options: DecodeOptions = _FOR_VIEWING) -> tuple[int, int]:
    """Width and height, from the header alone."""
    with _reading(reference) as file:
        if reference.page and _is_pdf(file):
            return _rendered_size(reference, options)[1]
        if reference.page:  # seeking to it would read the header of every earlier page
            return _tiff_pages(reference.source)[reference.page - 1].size
        image, orientation = _opened(reference, file, options)
        return (image.height, image.width) if orientation >= 5 else image.size


def content_of(reference: ImageRef) -> int:
    """A digest of the image file's bytes, and of which page it is."""
    try:
        if reference.page is None:
            return _digest(reference.source)
        content = _document_digest(reference.source).to_bytes(16)
    except OSError as error:
        raise RowProblem(f"cannot open image {reference.name}: {error.strerror}") from None
    return xxhash.xxh3_128_intdigest(content, seed=reference.page)


def decode(reference: ImageRef, options: DecodeOptions = _FOR_VIEWING) -> Image.Image:
    with _reading(reference) as file:
        if reference.page and _is_pdf(file):
            return pdf_file.render(file, reference.page - 1, _rendered_size(reference, options)[0])
        image, orientation = _opened(reference, file, options)
        rgb = _on_white(_eight_bit(image, (16,) if options.is_version_1 else _SENSOR_BITS))
        # Only the orientation is passed on, since Pillow would fail to rewrite broken EXIF.
        rgb.info = {}
        rgb.getexif()[ExifTags.Base.Orientation] = orientation
        ImageOps.exif_transpose(rgb, in_place=True)
        return rgb


def page_count(reference: ImageRef) -> int:
    """Of a PDF, or of a TIFF with several pages. 0 for any other file."""
    with _reading(reference) as file:
        if _is_pdf(file):
            return len(_pdf_sizes(reference.source))
        pages = len(_tiff_pages(reference.source)) if _head(file)[:2] in (b"II", b"MM") else 0
        return pages if pages > 1 else 0


def format_of(source: Source) -> str | None:
    """Such as "PNG" or "PDF", by the content. None if the file is no image."""
    try:
        with _reading(ImageRef("", source)) as file:
            return "PDF" if _is_pdf(file) else Image.open(file, formats=_formats()).format
    except RowProblem:
        return None


def _formats() -> list[str]:
    Image.init()
    return [format for format in FORMATS if format in Image.OPEN]


def _open(source: Source) -> IO[bytes]:
    if isinstance(source, Excerpt):
        source = _last_excerpt(source, version_of(Path(source.path)))
    return io.BytesIO(source) if isinstance(source, bytes) else open(source, "rb")


@lru_cache(1)
def _last_excerpt(excerpt: Excerpt, version: int) -> bytes:
    """Kept, since each page of a document in a tar file asks for it again."""
    return excerpt.read()


@contextmanager
def _reading(reference: ImageRef) -> Iterator[IO[bytes]]:
    name = reference.name
    try:
        with _open(reference.source) as file:
            yield file
    except RowProblem:
        raise
    except UnreadableFile as problem:
        raise RowProblem(f"image {name} {problem}") from None
    except Image.DecompressionBombError:
        raise RowProblem(
            f"image {name} has more than the limit of {MAX_PIXELS:,} pixels. Scale it down"
        ) from None
    except Image.UnidentifiedImageError:
        raise RowProblem(
            f"image {name} is corrupt, or in none of the formats {', '.join(_formats())}, PDF"
        ) from None
    except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
        raise RowProblem(f"cannot open image {name}: {error.strerror}") from None
    except Exception as error:  # each of Pillow's decoders has its own errors
        raise RowProblem(f"image {name} is corrupt: {error}") from None


def _head(file: IO[bytes]) -> bytes:
    head = file.read(32)
    file.seek(0)
    return head


def _is_pdf(file: IO[bytes]) -> bool:
    return _head(file).lstrip(b"\xef\xbb\xbf\r\n ").startswith(b"%PDF-")


def _once_per_file(read: Callable[[Source], _Value]) -> Callable[[Source], _Value]:
    """Caches `read` until the file changes, since each page of a document asks again."""
    of_file = lru_cache(_REMEMBERED_FILES)(lambda source, version: read(source))
    of_bytes = lru_cache(1)(read)

    def cached(source: Source) -> _Value:
        if isinstance(source, bytes):
            return of_bytes(source)
        path = Path(source.path if isinstance(source, Excerpt) else source)
        return of_file(source, (path.absolute(), version_of(path)))

    return cached


def _digest(source: Source) -> int:
    digest = xxhash.xxh3_128()
    with _open(source) as file:
        while chunk := file.read(2**20):
            digest.update(chunk)
    return digest.intdigest()


_document_digest = _once_per_file(_digest)


def _up_to_the_limit(pages: Iterator[_Value]) -> list[_Value]:
    listed = list(itertools.islice(pages, MAX_PAGES + 1))
    if len(listed) > MAX_PAGES:
        raise UnreadableFile(f"has more than the limit of {MAX_PAGES:,} pages. Split it")
    return listed


@_once_per_file
def _pdf_sizes(source: Source) -> list[tuple[float, float]]:
    with _open(source) as file, closing(pdf_file.page_sizes(file)) as sizes:
        return _up_to_the_limit(sizes)


def _rendered_size(page: ImageRef, options: DecodeOptions) -> tuple[float, tuple[int, int]]:
    """The pixels per point at which a PDF's page is rendered, and its size at that scale."""
    assert page.page is not None
    width, height = _pdf_sizes(page.source)[page.page - 1]
    if options.pdf_dpi:
        scale = options.pdf_dpi / pdf_file.POINTS_PER_INCH
    else:
        assert options.canvas is not None
        zoom = _ABOVE_ANY_CANVAS / max(width, height)
        zoomed, fit = (math.ceil(width * zoom), math.ceil(height * zoom)), options.image_fit
        largest = options.canvas(*fitted_size(zoomed, fit))
        if fit in (None, "stretch"):
            scale = max(largest.width / width, largest.height / height)
        else:
            scale = zoom * largest.width / square_edge(zoomed, fit)
        scale = min(scale, options.highest_default_dpi / pdf_file.POINTS_PER_INCH)
    size = math.ceil(width * scale), math.ceil(height * scale)
    if size[0] * size[1] > MAX_PIXELS:
        raise UnreadableFile(
            f"has more than the limit of {MAX_PIXELS:,} pixels. Set a lower data.pdf_dpi"
        )
    return scale, size


@_once_per_file
def _tiff_pages(source: Source) -> list[_Frame]:
    """The frames that are pages. Others are thumbnails, masks, or levels of a pyramid."""

    def pages(image: Any) -> Iterator[_Frame]:
        for frame in itertools.count():
            try:
                image.seek(frame)
            except EOFError:
                return
            except SyntaxError:  # Pillow has no mode for a mask
                if not _is_extra(image):
                    raise
            if not _is_extra(image):
                yield _Frame(frame, image.size)

    with _open(source) as file:
        image = Image.open(file, formats=["TIFF"])
        first = _Frame(0, image.size)
        return _up_to_the_limit(pages(image)) or [first]


def _is_extra(frame: Any) -> bool:
    tags = frame.tag_v2
    is_reduced = tags.get(ExifTags.Base.SubfileType) == 2
    return is_reduced or bool(tags.get(ExifTags.Base.NewSubfileType, 0) & _THUMBNAIL_OR_MASK)


def _opened(
    reference: ImageRef, file: IO[bytes], options: DecodeOptions
) -> tuple[Image.Image, int]:
    """The image, with only its header read, and its EXIF orientation."""
    if _is_pdf(file):
        raise UnreadableFile("is a PDF. Give it the extension .pdf")
    image = Image.open(file, formats=_formats())
    if image.format == "TIFF" and not options.is_version_1:
        frames = _tiff_pages(reference.source)
        if len(frames) > 1 and not reference.page:
            raise UnreadableFile(f"is a TIFF of {len(frames)} pages. Give it the extension .tif")
        image.seek(frames[(reference.page or 1) - 1].number)
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    return image, _orientation(image, file)


def _orientation(image: Image.Image, file: IO[bytes]) -> int:
    if image.format == "TIFF":  # Pillow applies a TIFF's orientation itself
        return 1
    try:
        # PNG's own getexif decodes the image, which is worth it only if EXIF follows the pixels.
        if image.format == "PNG" and "exif" not in image.info and _may_end_in_exif(file):
            image.load()
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)
    except Exception:  # viewers show a photo with broken EXIF as it is stored
        return 1
    return int(orientation) if orientation in range(1, 9) else 1


def _may_end_in_exif(file: IO[bytes]) -> bool:
    file.seek(max(file.seek(0, io.SEEK_END) - _LARGEST_TRAILER, 0))
    return b"eXIf" in file.read()


def _eight_bit(image: Image.Image, depths: tuple[int, ...]) -> Image.Image:
    """Loads the image. Pillow's conversion clips at 255, which turns a 16-bit image white.

    Sensors fill only the low bits of 16, so white is the top of the least depth that fits.
    """
    tiles = getattr(image, "tile", ())
    has_high_bytes = image.mode in ("RGB", "RGBA") and any(";16" in str(t.args) for t in tiles)
    has_high_bytes &= image.format != "BMP"  # where 16 is the bits of a whole pixel
    image.load()
    if has_high_bytes:  # of 16-bit colour, they are all that Pillow keeps
        pixels = np.array(image)
        top = _first_above(pixels[..., :3].max(), [2 ** (n - 8) - 1 for n in depths if n > 8])
        pixels[..., :3] *= 255 // int(top)
        return image if top == 255 else Image.fromarray(pixels)
    if not image.mode.startswith(("I", "F")):
        return image
    values = np.nan_to_num(np.asarray(image, dtype=np.float32))
    whites = [2**bits - 1 for bits in depths]
    if not (image.mode.startswith("I;16") or image.format in ("PNG", "PPM")):
        whites = [1, 255, *whites] if image.mode == "F" else [255, *whites]
    white = _first_above(values.max(), whites)
    grey = (values * (255 / white)).round().clip(0, 255).astype(np.uint8)
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)


def _first_above(peak: float, tops: list[int]) -> float:
    return float(next((top for top in tops if peak <= top), peak))


def _on_white(image: Image.Image) -> Image.Image:
    """Always a copy, whose `info` may be cleared. Pillow's file readers keep state in theirs."""
    if not image.has_transparency_data:
        return image.convert("RGB")
    white = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")
