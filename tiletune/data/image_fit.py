"""data.image_fit: makes an image square before the family's own image processing."""

from itertools import pairwise
from math import ceil

import numpy as np
from PIL import Image, ImageStat

Size = tuple[int, int]  # width, height

# No model sees a longer edge, and padding a long strip could otherwise take gigabytes.
_LONGEST_EDGE = 4096
_MOST_STRIPS, _CUTS_PER_STRIP = 16, 48
_STRIP_ROOM = 1.25  # the longest strip over the mean one, so that cuts can fall between words


def square_edge(size: Size, fit: str) -> int:
    """The square's edge, in the image's own pixels."""
    short, long = sorted(size)
    if fit == "fold":
        return _folded_edge(long, short, _strip_count(long, short))
    return short if fit == "crop" else long


def fitted_size(size: Size, fit: str | None) -> Size:
    """The size of `fitted`'s result, which follows from the image's header."""
    return (min(square_edge(size, fit), _LONGEST_EDGE),) * 2 if fit else size


def fitted(image: Image.Image, fit: str | None) -> Image.Image:
    """`image` is RGB. None leaves it as it is."""
    if not fit:
        return image
    (width, height), edge = image.size, square_edge(image.size, fit)
    square = fitted_size(image.size, fit)
    if fit == "stretch":
        return image.resize(square, Image.Resampling.LANCZOS)
    if fit == "crop":
        left, top = (width - edge) // 2, (height - edge) // 2
        middle = image.crop((left, top, left + edge, top + edge))
        return middle.resize(square, Image.Resampling.LANCZOS)
    strips = _strip_count(max(image.size), min(image.size)) if fit == "fold" else 1
    if edge > _LONGEST_EDGE:
        width, height = (max(side * _LONGEST_EDGE // edge, 1) for side in image.size)
        image = image.resize((width, height), Image.Resampling.LANCZOS)
    if width >= height:
        return _stacked(image, strips, square[0])
    turn = Image.Transpose.TRANSPOSE  # the strips of a tall image go side by side
    return _stacked(image.transpose(turn), strips, square[0]).transpose(turn)


def _strip_count(long: int, short: int) -> int:
    """The number of strips that gives the smallest square, and so the most detail."""
    return min(range(1, _MOST_STRIPS + 1), key=lambda strips: _folded_edge(long, short, strips))


def _folded_edge(long: int, short: int, strips: int) -> int:
    return max(min(ceil(_STRIP_ROOM * long / strips), long), strips * short)


def _stacked(image: Image.Image, strips: int, edge: int) -> Image.Image:
    """A wide image's strips from top to bottom, on its median colour, such as the paper's."""
    square = Image.new("RGB", (edge, edge), tuple(ImageStat.Stat(image).median))
    for index, (left, right) in enumerate(pairwise([0, *_cuts(image, strips, edge), image.width])):
        top = index * edge // strips + (edge // strips - image.height) // 2
        square.paste(image.crop((left, 0, right, image.height)), (0, top))
    return square


def _cuts(image: Image.Image, strips: int, edge: int) -> list[int]:
    """The columns that have the least ink in all, among those that let each strip fit `edge`."""
    if strips == 1:
        return []
    ink = np.asarray(image.convert("L")).std(axis=0, dtype=np.float32)
    # Smoothing favours the space between words over the gap between letters.
    ink = np.convolve(ink, np.bartlett(image.height // 4 * 2 + 3), mode="same")
    columns = np.linspace(0, image.width, strips * _CUTS_PER_STRIP + 1).astype(int)
    lengths = columns[:, None] - columns  # [a strip's end, its start]
    costs = np.where((lengths > 0) & (lengths <= edge), np.append(ink, 0)[columns], np.inf)
    least, starts = np.where(columns == 0, 0, np.inf), []  # by where the strips so far end
    for _ in range(strips):
        starts.append((totals := costs + least).argmin(axis=1))
        least = totals.min(axis=1)
    cuts = [-1]
    for start in starts[:0:-1]:
        cuts.append(start[cuts[-1]])
    return [int(column) for column in columns[cuts[:0:-1]]]
