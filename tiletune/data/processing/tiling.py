"""A decoded image cut into tiles."""

import math
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

from checkpoint.spec import aspect_ratios
from tiletune.data.processing.sample import TiledImage

# transformers resizes with torch's 8-bit kernels, which round a little differently from Pillow's.
_TORCH_MODES = {Image.Resampling.BILINEAR: "bilinear", Image.Resampling.BICUBIC: "bicubic"}


class Canvas(NamedTuple):
    rows: int
    columns: int
    width: int  # of the resized image, which lies at the top left
    height: int


def choose_canvas(width: int, height: int, tile_size: int, max_tiles: int) -> Canvas:
    """The tightest canvas that holds the image or, if none does, the one that shrinks it least."""

    def cost(layout: tuple[int, int]) -> tuple[bool, float, int]:
        rows, columns = layout
        scale = min(rows * tile_size / height, columns * tile_size / width)
        return scale < 1, -scale if scale < 1 else scale, rows * columns

    rows, columns = min(aspect_ratios(max_tiles), key=cost)
    # Only an image that is smaller than a tile grows. The rounding is transformers'.
    box_width = min(max(width, tile_size), columns * tile_size)
    box_height = min(max(height, tile_size), rows * tile_size)
    if box_width / width < box_height / height:
        box_height = min(max(math.floor(height * (box_width / width)), 1), box_height)
    else:
        box_width = min(max(math.floor(width * (box_height / height)), 1), box_width)
    return Canvas(rows, columns, box_width, box_height)


def tile(
    image: Image.Image, canvas: Canvas, tile_size: int, resample: Image.Resampling
) -> TiledImage:
    rows, columns, width, height = canvas
    if resample not in _TORCH_MODES:
        image = image.resize((width, height), resample)
    pixels = torch.from_numpy(np.array(image))[None].permute(0, 3, 1, 2)  # [1, 3, height, width]
    if image.size != (width, height):
        pixels = F.interpolate(pixels, (height, width), mode=_TORCH_MODES[resample], antialias=True)
    padded = F.pad(pixels[0], (0, columns * tile_size - width, 0, rows * tile_size - height))
    tiles = padded.reshape(3, rows, tile_size, columns, tile_size).permute(1, 3, 0, 2, 4)
    return TiledImage(tiles.reshape(-1, 3, tile_size, tile_size).contiguous(), rows, columns)
