"""How llama.cpp cuts an image into tiles, and how that differs from transformers.

The `llama.cpp` numerics follow commit f5e6915c2, which stretches an image to whole tiles. The
`llama.cpp-b9222` numerics follow that build, which pads it.
"""

from math import ceil, isqrt, prod

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from checkpoint.source import Format
from checkpoint.spec import Numerics
from tiletune.data.images import scaled_by_pillow
from tiletune.data.sample import Canvas
from tiletune.models.idefics3.config import Idefics3Spec
from tiletune.models.idefics3.images import scaled_size

_B9222: Numerics = "llama.cpp-b9222"
_RUNTIMES: dict[Numerics, str] = {
    "transformers": "transformers 5",
    "llama.cpp": "llama.cpp f5e6915c2",
    _B9222: "llama.cpp b9222",
}


def longest_edge(spec: Idefics3Spec) -> int:
    """The edge that llama.cpp scales an image to. Never 0, which later builds read as no limit."""
    vision = spec.vision
    edge = min(vision.longest_edge, isqrt(vision.max_tiles) * vision.tile_size)
    # b9222 scales in fp32. At an exact multiple of the tile size, rounding can add a line of tiles.
    return edge - 1 if spec.numerics == _B9222 else edge


def choose_canvas(width: int, height: int, spec: Idefics3Spec) -> Canvas:
    """llama.cpp always adds the whole view, even to a single tile."""
    side, edge = spec.vision.tile_size, longest_edge(spec)
    if spec.numerics != _B9222:
        columns, rows = (ceil(length / side) for length in scaled_size(width, height, edge))
        return Canvas(rows, columns, columns * side, rows * side, whole_view=True)
    size = np.array([width, height], dtype=np.float32)
    grid = np.ceil(size * (np.float32(edge) / size.max()) / side)
    fitted = np.minimum(np.ceil(size * (grid * side / size).min()), grid * side)
    return Canvas(int(grid[1]), int(grid[0]), int(fitted[0]), int(fitted[1]), whole_view=True)


def views(pixels: Tensor, canvas: Canvas, spec: Idefics3Spec) -> list[Tensor]:
    """The image on its grid of tiles, and the whole view. All are [3, height, width], uint8."""
    side, (_, height, width) = spec.vision.tile_size, pixels.shape
    if spec.numerics != _B9222:
        pixels = _lanczos(pixels, *scaled_size(width, height, longest_edge(spec)))
        pixels = _lanczos(pixels, canvas.width, canvas.height)
        return [pixels, _lanczos(pixels, side, side)]
    fitted = _cubic(_cubic(pixels, 2, canvas.width), 1, canvas.height).add(0.5).clamp(0, 255)
    across, down = canvas.columns * side - canvas.width, canvas.rows * side - canvas.height
    centred = F.pad(fitted, (across // 2, across - across // 2, down // 2, down - down // 2))
    return [centred.byte(), _linear(_linear(pixels, 2, side), 1, side).byte()]


def _lanczos(pixels: Tensor, width: int, height: int) -> Tensor:
    """Resize the width first, as llama.cpp does. Pillow may not, and each pass rounds to 8 bits."""
    pixels = scaled_by_pillow(pixels, width, pixels.shape[1], Image.Resampling.LANCZOS)
    return scaled_by_pillow(pixels, width, height, Image.Resampling.LANCZOS)


def _linear(pixels: Tensor, dim: int, size: int) -> Tensor:
    """Resize one dim, with aligned corners and no antialiasing."""
    step = torch.tensor(pixels.shape[dim] - 1) / (size - 1)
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


def runtimes(spec: Idefics3Spec) -> str:
    return " and ".join(_RUNTIMES[numerics] for numerics in _matching(spec))


def _matching(spec: Idefics3Spec) -> tuple[Numerics, ...]:
    """The numerics that lay out images as this model's do."""
    if spec.vision.max_tiles > 1 and spec.numerics != _B9222:
        return "transformers", "llama.cpp"
    return (spec.numerics,)


def layout_notices(spec: Idefics3Spec, format: Format) -> list[str]:
    """One for each runtime of the format that would lay out images otherwise than training did."""
    serving: dict[Format, list[Numerics]] = {"hf": ["transformers"], "gguf": ["llama.cpp", _B9222]}
    return [
        f"{_RUNTIMES[other]} {_layout(spec, other)}, so replies may differ there. This model's "
        f"layout is that of {runtimes(spec)}, which {_layout(spec, spec.numerics)}. To serve it "
        f"in {_RUNTIMES[other]}, train with model.numerics={other}."
        for other in serving.get(format, ())
        if other not in _matching(spec)
    ]


def _layout(spec: Idefics3Spec, numerics: Numerics) -> str:
    if spec.vision.max_tiles > 1:
        stretches = "stretches an image to whole tiles"
        return "pads an image to whole tiles" if numerics == _B9222 else stretches
    if numerics == "transformers":
        return "shows an image once"
    fit = "padded" if numerics == _B9222 else "stretched"
    return f"shows an image twice, as a {fit} tile and as the whole view"
