"""From an image file to upright RGB pixels, resized as transformers does and cut into tiles."""

import io
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
import torch.nn.functional as F
import xxhash
from PIL import ExifTags, Image, ImageOps
from torch import Tensor

from tiletune.data.conversation import MAX_PIXELS, Excerpt, ImageRef, RowProblem

# Pillow reads more formats, but runs external programs for some of them.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "PPM")

_LARGEST_TRAILER = 2**18  # bytes searched for EXIF: four times the most that a JPEG holds

# Pillow's own limit is below a phone's full resolution. Ours is an error, so its warning is noise.
Image.MAX_IMAGE_PIXELS = MAX_PIXELS
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
# transformers resizes with torch's 8-bit kernels, which round a little differently from Pillow's.
_TORCH_MODES = {Image.Resampling.BILINEAR: "bilinear", Image.Resampling.BICUBIC: "bicubic"}
if torch.__version__ >= "2.12":
    _TORCH_MODES[Image.Resampling.LANCZOS] = "lanczos"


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


def pixels_of(image: Image.Image) -> Tensor:
    """[3, height, width], uint8."""
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)


def scaled(pixels: Tensor, width: int, height: int, resample: Image.Resampling) -> Tensor:
    if pixels.shape[1:] == (height, width):
        return pixels
    # The fast kernels want channels last, and the batch dim's stride to say so too.
    batch = pixels.permute(1, 2, 0)[None].permute(0, 3, 1, 2)
    if mode := _TORCH_MODES.get(resample):
        return F.interpolate(batch, (height, width), mode=mode, antialias=True)[0]
    return scaled_by_pillow(pixels, width, height, resample)


def scaled_by_pillow(pixels: Tensor, width: int, height: int, resample: Image.Resampling) -> Tensor:
    image = Image.fromarray(pixels.permute(1, 2, 0).numpy())
    return pixels_of(image.resize((width, height), resample))


def cut_up(pixels: Tensor, side: int) -> Tensor:
    """[3, rows * side, columns * side] -> [tiles, 3, side, side], row by row."""
    grid = pixels.reshape(3, pixels.shape[1] // side, side, -1, side)
    return grid.permute(1, 3, 0, 2, 4).flatten(0, 1).contiguous()


def joined(tiles: Tensor, rows: int, columns: int) -> Image.Image:
    """The inverse of `cut_up`. Tiles after the grid, such as a whole view, are left out."""
    # [rows, columns, 3, tile, tile] -> [height, width, 3]
    grid = tiles[: rows * columns].unflatten(0, (rows, columns)).permute(0, 3, 1, 4, 2)
    return Image.fromarray(grid.flatten(2, 3).flatten(0, 1).numpy())


def pixel_statistics(settings: Mapping[str, Any]) -> tuple[float, list[float], list[float]]:
    """An image processor's rescale factor, mean and std, with transformers' defaults."""

    def channels(name: str, off: float) -> list[float]:
        value = settings.get(name, 0.5) if settings.get("do_normalize", True) else off
        return [value] * 3 if isinstance(value, int | float) else list(value)

    factor = settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 1
    return factor, channels("image_mean", off=0), channels("image_std", off=1)
