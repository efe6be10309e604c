"""Pixels, resized as transformers does and cut into tiles."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

# transformers resizes with torch's 8-bit kernels, which round a little differently from Pillow's.
_TORCH_MODES = {Image.Resampling.BILINEAR: "bilinear", Image.Resampling.BICUBIC: "bicubic"}
if torch.__version__ >= "2.12":
    _TORCH_MODES[Image.Resampling.LANCZOS] = "lanczos"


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
