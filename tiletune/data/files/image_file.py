"""From an image file to upright RGB pixels."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np
import xxhash
from PIL import ExifTags, Image, ImageOps

from tiletune.data.conversation import MAX_PIXELS, Excerpt, ImageRef, RowProblem

# Pillow reads more formats, but runs external programs for some of them.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "PPM")

_LARGEST_TRAILER = 2**18  # bytes searched for EXIF: four times the most that a JPEG holds

# Pillow's own limit is below a phone's full resolution. Ours is an error, so its warning is noise.
Image.MAX_IMAGE_PIXELS = MAX_PIXELS
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


def upright_size(reference: ImageRef) -> tuple[int, int]:
    """Width and height, from the header alone."""
    with _opened(reference) as (image, orientation):
        return (image.height, image.width) if orientation >= 5 else image.size


def content_of(reference: ImageRef) -> int:
    """A digest of the image file's bytes."""
    source = reference.source
    try:
        source = source.read() if isinstance(source, Excerpt) else source
        content = source if isinstance(source, bytes) else Path(source).read_bytes()
    except OSError as error:
        raise RowProblem(f"cannot open image {reference.name}: {error.strerror}") from None
    return xxhash.xxh3_128_intdigest(content)


def decode(reference: ImageRef) -> Image.Image:
    with _opened(reference) as (image, orientation):
        image.load()
        rgb = _on_white(_eight_bit(image))
        # Only the orientation is passed on, since Pillow would fail to rewrite broken EXIF.
        rgb.info = {}
        (exif := rgb.getexif()).clear()
        exif[ExifTags.Base.Orientation] = orientation
        ImageOps.exif_transpose(rgb, in_place=True)
        return rgb


@contextmanager
def _opened(reference: ImageRef) -> Iterator[tuple[Image.Image, int]]:
    name, source = reference.name, reference.source
    Image.init()
    formats = [format for format in FORMATS if format in Image.OPEN]
    try:
        source = source.read() if isinstance(source, Excerpt) else source
        with io.BytesIO(source) if isinstance(source, bytes) else open(source, "rb") as file:
            image = Image.open(file, formats=formats)
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image, _orientation(image, file)
    except Image.DecompressionBombError:
        raise RowProblem(
            f"image {name} has more than the limit of {MAX_PIXELS:,} pixels. Scale it down"
        ) from None
    except Image.UnidentifiedImageError:
        raise RowProblem(
            f"image {name} is corrupt, or in none of the formats {', '.join(formats)}"
        ) from None
    except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
        raise RowProblem(f"cannot open image {name}: {error.strerror}") from None
    except Exception as error:  # each of Pillow's decoders has its own errors
        raise RowProblem(f"image {name} is corrupt: {error}") from None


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


def _eight_bit(image: Image.Image) -> Image.Image:
    """Pillow's conversion clips at 255, which turns a 16-bit image white."""
    if not image.mode.startswith(("I", "F")):
        return image
    values = np.nan_to_num(np.asarray(image, dtype=np.float32))
    peak = float(values.max())
    # Floats and 32-bit integers state no range, so theirs is the first usual one that fits.
    ranges = (1.0, 255.0, 65535.0) if image.mode == "F" else (255.0, 65535.0)
    sixteen_bit = image.mode.startswith("I;16") or image.format in ("PNG", "PPM")
    white = 65535.0 if sixteen_bit else next((top for top in ranges if peak <= top), peak)
    grey = (values * (255 / white)).round().clip(0, 255).astype(np.uint8)
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)


def _on_white(image: Image.Image) -> Image.Image:
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    white = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")
