"""How llama.cpp scales images, and the notices for a model that was trained otherwise.

The `llama.cpp` numerics follow commit f5e6915c2, and `llama.cpp-b9222` that build. Pixels are
[3, height, width], uint8.
"""

from collections.abc import Mapping
from math import prod

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from checkpoint.source import Format
from checkpoint.spec import Numerics
from tiletune.data.images import scaled_by_pillow
from tiletune.data.sample import Canvas

# What each runtime does with a model's images, as in "pads an image to a square".
ImageLayouts = Mapping[Numerics, str]

B9222: Numerics = "llama.cpp-b9222"
_RUNTIMES: dict[Numerics, str] = {
    "transformers": "transformers 5",
    "llama.cpp": "llama.cpp f5e6915c2",
    B9222: "llama.cpp b9222",
}


def padded_canvas(width: int, height: int, rows: int, columns: int, side: int) -> Canvas:
    """The image keeps its shape. llama.cpp computes its size in fp32, and rounds up."""
    size = np.array([width, height], dtype=np.float32)
    room = np.array([columns * side, rows * side], dtype=np.float32)
    fitted = np.minimum(np.ceil(size * (room / size).min()), room)
    return Canvas(rows, columns, int(fitted[0]), int(fitted[1]))


def centred_on_black(pixels: Tensor, canvas: Canvas, side: int) -> Tensor:
    across, down = canvas.columns * side - canvas.width, canvas.rows * side - canvas.height
    return F.pad(pixels, (across // 2, across - across // 2, down // 2, down - down // 2))


def antialiased(pixels: Tensor, width: int, height: int, resample: Image.Resampling) -> Tensor:
    """f5e6915c2 resizes the width first. Pillow may not, and each pass rounds to 8 bits."""
    pixels = scaled_by_pillow(pixels, width, pixels.shape[1], resample)
    return scaled_by_pillow(pixels, width, height, resample)


def b9222_bilinear(pixels: Tensor, width: int, height: int) -> Tensor:
    return _linear(_linear(pixels, 2, width), 1, height).byte()


def b9222_bicubic(pixels: Tensor, width: int, height: int) -> Tensor:
    return _cubic(_cubic(pixels, 2, width), 1, height).add(0.5).clamp(0, 255).byte()


def _linear(pixels: Tensor, dim: int, size: int) -> Tensor:
    """Resize one dim, with aligned corners and no antialiasing."""
    step = torch.tensor(pixels.shape[dim] - 1) / max(size - 1, 1)
    (low, high), fraction = _neighbours(pixels, dim, torch.arange(size) * step, range(2))
    return low + (high - low) * fraction


def _cubic(pixels: Tensor, dim: int, size: int) -> Tensor:
    """Resize one dim by Lagrange interpolation through four pixels, with no antialiasing."""
    step, offsets = torch.tensor(pixels.shape[dim]) / size, range(-1, 3)
    values, fraction = _neighbours(pixels, dim, torch.arange(size) * step, offsets)
    weights = (prod((fraction - j) / (i - j) for j in offsets if j != i) for i in offsets)
    return torch.stack([v * w for v, w in zip(values, weights, strict=True)]).sum(0)


def _neighbours(
    pixels: Tensor, dim: int, positions: Tensor, offsets: range
) -> tuple[list[Tensor], Tensor]:
    """The pixels at each offset from the positions' floors, and the positions' fractions."""
    indices = ((positions.long() + offset).clamp(0, pixels.shape[dim] - 1) for offset in offsets)
    fraction = positions.frac()[:, None] if dim == 1 else positions.frac()
    return [pixels.index_select(dim, index).float() for index in indices], fraction


def matching_runtimes(layouts: ImageLayouts, numerics: Numerics) -> str:
    same = (other for other, layout in layouts.items() if layout == layouts[numerics])
    return " and ".join(_RUNTIMES[other] for other in same)


def layout_notices(layouts: ImageLayouts, numerics: Numerics, format: Format) -> list[str]:
    """One for each runtime of the format that would lay out images otherwise than training did."""
    serving: dict[Format, list[Numerics]] = {"hf": ["transformers"], "gguf": ["llama.cpp", B9222]}
    return [
        f"{_RUNTIMES[other]} {layouts[other]}, so replies may differ there. This model's layout is "
        f"that of {matching_runtimes(layouts, numerics)}, which {layouts[numerics]}. To serve it "
        f"in {_RUNTIMES[other]}, train with model.numerics={other}."
        for other in serving.get(format, ())
        if layouts[other] != layouts[numerics]
    ]
