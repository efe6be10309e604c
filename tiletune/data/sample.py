"""A tokenized sample with its tiled images, ready to be packed."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch

Normalization = tuple[Sequence[float], Sequence[float]]  # per channel: scale, then shift


class Canvas(NamedTuple):
    """An image's arrangement of tiles, and its size on them."""

    rows: int
    columns: int
    width: int  # of the resized image, before it is padded or cropped
    height: int
    whole_view: bool = False  # one more tile holds the whole image, scaled down

    @property
    def tiles(self) -> int:
        return self.rows * self.columns + self.whole_view


_ONE_TILE = Canvas(1, 1, 1, 1)


@dataclass(frozen=True, eq=False)
class TiledImage:
    pixels: torch.Tensor  # [tiles, 3, tile, tile], uint8: the grid row by row, then any whole view
    rows: int
    columns: int
    content: int | None = None  # a digest of its file. Images with the same one are encoded once

    @property
    def canvas(self) -> Canvas:
        """The arrangement of tiles. Width and height are no longer known, and are set to 1."""
        return Canvas(self.rows, self.columns, 1, 1, len(self.pixels) > self.rows * self.columns)

    @classmethod
    def blank(cls, tile_size: int, canvas: Canvas = _ONE_TILE) -> Self:
        pixels = torch.zeros(canvas.tiles, 3, tile_size, tile_size, dtype=torch.uint8)
        return cls(pixels, canvas.rows, canvas.columns)


@dataclass(frozen=True)
class Sample:
    tokens: list[int]
    supervised: list[bool]  # per token: whether the loss covers predicting it
    images: list[TiledImage]  # in the order of their tokens

    @property
    def contents(self) -> tuple[int | None, ...]:
        return tuple(image.content for image in self.images)

    def is_prefix_of(self, other: "Sample") -> bool:
        """In its tokens and its images."""
        same_images = (
            None not in self.contents and other.contents[: len(self.images)] == self.contents
        )
        return same_images and other.tokens[: len(self.tokens)] == self.tokens


def distinct_images(samples: Sequence[Sample]) -> tuple[list[TiledImage], list[list[int]]]:
    """The distinct images, and for each sample the indices of its images among them."""
    seen: dict[object, tuple[int, TiledImage]] = {}

    def index_of(image: TiledImage) -> int:
        key = object() if image.content is None else image.content
        return seen.setdefault(key, (len(seen), image))[0]

    shown = [list(map(index_of, sample.images)) for sample in samples]
    return [image for _, image in seen.values()], shown
