"""A decoded image cut into tiles."""

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

from tiletune.data.canvas import Canvas
from tiletune.data.sample import TiledImage

# transformers resizes with torch's 8-bit kernels, which round a little differently from Pillow's.
_TORCH_MODES = {Image.Resampling.BILINEAR: "bilinear", Image.Resampling.BICUBIC: "bicubic"}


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
