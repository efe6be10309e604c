"""Resizing an image as transformers does, and cutting it into tiles."""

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
    image = Image.fromarray(pixels.permute(1, 2, 0).numpy())
    return pixels_of(image.resize((width, height), resample))


def cut_up(pixels: Tensor, side: int) -> Tensor:
    """[3, rows * side, columns * side] -> [tiles, 3, side, side], row by row."""
    grid = pixels.reshape(3, pixels.shape[1] // side, side, -1, side)
    return grid.permute(1, 3, 0, 2, 4).flatten(0, 1).contiguous()
