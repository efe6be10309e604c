"""How llama.cpp cuts an image into tiles, and how that differs from transformers.

The `llama.cpp` numerics follow commit f5e6915c2, which stretches an image to whole tiles. The
`llama.cpp-b9222` numerics follow that build, which pads it.
"""

from math import ceil, isqrt

import numpy as np
from PIL import Image
from torch import Tensor

from tiletune.data.sample import Canvas
from tiletune.models.common.llama_cpp import (
    B9222,
    ImageLayouts,
    antialiased,
    b9222_bicubic,
    b9222_bilinear,
    centred_on_black,
    padded_canvas,
)
from tiletune.models.idefics3.config import Idefics3Spec
from tiletune.models.idefics3.images import scaled_size

_LANCZOS = Image.Resampling.LANCZOS


def longest_edge(spec: Idefics3Spec) -> int:
    """The edge that llama.cpp scales an image to. Never 0, which later builds read as no limit."""
    vision = spec.vision
    edge = min(vision.longest_edge, isqrt(vision.max_tiles) * vision.tile_size)
    # b9222 scales in fp32. At an exact multiple of the tile size, rounding can add a line of tiles.
    return edge - 1 if spec.numerics == B9222 else edge


def choose_canvas(width: int, height: int, spec: Idefics3Spec) -> Canvas:
    """llama.cpp always adds the whole view, even to a single tile."""
    side, edge = spec.vision.tile_size, longest_edge(spec)
    if spec.numerics != B9222:
        columns, rows = (ceil(length / side) for length in scaled_size(width, height, edge))
        return Canvas(rows, columns, columns * side, rows * side, whole_view=True)
    size = np.array([width, height], dtype=np.float32)
    columns, rows = map(int, np.ceil(size * (np.float32(edge) / size.max()) / side))
    return padded_canvas(width, height, rows, columns, side)._replace(whole_view=True)


def views(pixels: Tensor, canvas: Canvas, spec: Idefics3Spec) -> list[Tensor]:
    """The image on its grid of tiles, and the whole view. All are [3, height, width], uint8."""
    side, (_, height, width) = spec.vision.tile_size, pixels.shape
    if spec.numerics != B9222:
        pixels = antialiased(pixels, *scaled_size(width, height, longest_edge(spec)), _LANCZOS)
        pixels = antialiased(pixels, canvas.width, canvas.height, _LANCZOS)
        return [pixels, antialiased(pixels, side, side, _LANCZOS)]
    fitted = b9222_bicubic(pixels, canvas.width, canvas.height)
    return [centred_on_black(fitted, canvas, side), b9222_bilinear(pixels, side, side)]


def image_layouts(spec: Idefics3Spec) -> ImageLayouts:
    if spec.vision.max_tiles > 1:
        stretches, pads = "stretches an image to whole tiles", "pads an image to whole tiles"
        return {"transformers": stretches, "llama.cpp": stretches, B9222: pads}
    return {
        "transformers": "shows an image once",
        "llama.cpp": "shows an image twice, as a stretched tile and as the whole view",
        B9222: "shows an image twice, as a padded tile and as the whole view",
    }
