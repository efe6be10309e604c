"""A contact sheet of images as the model gets them: resized, padded and cut into tiles."""

from collections.abc import Sequence
from math import ceil
from pathlib import Path

from PIL import Image, ImageDraw

from tiletune.data.files.image_file import upright_size
from tiletune.data.images import joined
from tiletune.data.processor import Processor
from tiletune.errors import UserError
from tiletune.tools.check_data.survey import TilingExample

_CELL = 400
_MARGIN = 16
_CAPTION = 40
_PER_ROW = 3


def save_tiling_picture(
    examples: Sequence[TilingExample], processor: Processor, path: Path
) -> None:
    across, down = _CELL + _MARGIN, _CELL + _CAPTION + _MARGIN
    columns, rows = min(len(examples), _PER_ROW), -(-len(examples) // _PER_ROW)
    sheet = Image.new("RGB", (columns * across + _MARGIN, rows * down + _MARGIN), "white")
    for index, example in enumerate(examples):
        row, column = divmod(index, _PER_ROW)
        sheet.paste(_cell(example, processor), (_MARGIN + column * across, _MARGIN + row * down))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        sheet.save(path)
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot save {path} ({error}). Give a .png file to --picture.") from error


def _cell(example: TilingExample, processor: Processor) -> Image.Image:
    rows, columns, width, height, whole_view = example.canvas
    tiles = processor.tiled(example.image, example.canvas).pixels
    tile_size, size = tiles.shape[-1], upright_size(example.image, processor.decoding)
    canvas = joined(tiles, rows, columns)

    side = _CELL / max(rows, columns)
    # Enlarged without smoothing, so that lost resolution shows.
    resample = Image.Resampling.NEAREST if side > tile_size else Image.Resampling.LANCZOS
    cell = Image.new("RGB", (_CELL, _CELL + _CAPTION), "white")
    cell.paste(canvas.resize((ceil(columns * side), ceil(rows * side)), resample), (0, _CAPTION))
    draw = ImageDraw.Draw(cell)
    caption = f"{example.origin[-50:]}\n{size[0]}x{size[1]} px to {width}x{height}, "
    if processor.family.spec.vision.is_patch_grid:
        caption += f"as {rows}x{columns} tokens"
    else:
        caption += f"on {rows}x{columns} tiles of {tile_size}{', and whole' if whole_view else ''}"
        for tile in range(rows * columns):
            left, top = tile % columns * side, _CAPTION + tile // columns * side
            draw.rectangle((left, top, left + side - 1, top + side - 1), outline="magenta", width=2)
    draw.text((0, 0), caption, fill="black", font_size=14)
    return cell
