"""Which arrangement of tiles an image gets, and its size on them."""

import math

from checkpoint.families.mllama.spec import aspect_ratios
from tiletune.data.processing.sample import Canvas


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
