"""How an image is scaled and split. The rounding is transformers'."""

from math import ceil

from PIL import Image
from torch import Tensor

from tiletune.data.images import scaled
from tiletune.data.sample import Canvas
from tiletune.models.idefics3.config import LONGEST_EDGE, Idefics3Vision


def scaled_size(width: int, height: int, longest_edge: int) -> tuple[int, int]:
    """The size that an image has before it is stretched to whole tiles."""
    is_wide = width >= height
    shorter = _with_longer_edge(width, height, longest_edge)[is_wide]
    shorter = max(shorter + shorter % 2, 1)
    width, height = (longest_edge, shorter) if is_wide else (shorter, longest_edge)
    if max(width, height) > LONGEST_EDGE:
        width, height = _with_longer_edge(width, height, LONGEST_EDGE)
    return max(width, 1), max(height, 1)


def choose_canvas(width: int, height: int, vision: Idefics3Vision) -> Canvas:
    side, rows, columns = vision.tile_size, 1, 1
    if vision.max_tiles > 1:
        size = scaled_size(width, height, vision.longest_edge)
        stretched = _with_longer_edge(*size, ceil(max(size) / side) * side)
        columns, rows = (max(ceil(edge / side), 1) for edge in stretched)
    return Canvas(rows, columns, columns * side, rows * side, whole_view=rows * columns > 1)


def views(
    pixels: Tensor, canvas: Canvas, vision: Idefics3Vision, resample: Image.Resampling
) -> list[Tensor]:
    """The image on its grid of tiles, and any whole view. All are [3, height, width], uint8."""
    side, (_, height, width) = vision.tile_size, pixels.shape
    pixels = scaled(pixels, *scaled_size(width, height, vision.longest_edge), resample)
    pixels = scaled(pixels, canvas.width, canvas.height, resample)
    return [pixels, scaled(pixels, side, side, resample)] if canvas.whole_view else [pixels]


def _with_longer_edge(width: int, height: int, edge: int) -> tuple[int, int]:
    ratio = width / height
    return (edge, int(edge / ratio)) if width >= height else (int(edge * ratio), edge)
