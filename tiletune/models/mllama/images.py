"""Mllama's image processing: the choice of tiles, and the encoder's packed input.

Meta's code and transformers pad each image to max_tiles tiles, and each tile with filler tokens to
a multiple of 8. Real tokens attend to that padding, so it cannot be dropped. But an image's padding
tiles are equal at every layer, and so are a tile's fillers. So each is computed once, and weighted
in attention by its number of copies.

The encoder's input and output are in tile order: the tokens of all real tiles, those of all padding
tiles, then one filler per tile. Its layers run in attention order: image by image, sorted by tile
count, so that attention takes its queries, keys and values as views.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

import torch
from torch import Tensor

from tiletune.data.sample import Canvas, Normalization, TiledImage
from tiletune.models.common.attention import DenseMetadata, SequenceGroup
from tiletune.models.mllama.config import MllamaSpec, MllamaVision, aspect_ratios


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


@dataclass(frozen=True)
class ImageInputs:
    pixels: Tensor  # pixel_values before normalization: [real tiles, 3, tile, tile], uint8
    normalization: Tensor  # [2, 3]
    table_slots: Tensor  # for each tile that has one, its entry in the flattened tile tables
    tiles: int  # real and padding
    to_attention_order: Tensor  # for each token in attention order, its index in tile order
    to_tile_order: Tensor  # for each token of the visible tiles, its index in attention order
    attention: DenseMetadata


@dataclass(frozen=True)
class ImageTokens:
    """Where one image's tokens lie in tile order."""

    real: Tensor
    padding: Tensor
    padding_copies: int


@dataclass(frozen=True)
class _Layout:
    """One image's tokens in attention order."""

    order: Tensor  # each token's index in tile order
    real: int  # the number of leading tokens that are not padding
    copies: Tensor | None  # how many tokens each stands for


def distinct_padding_tiles(real_tiles: int, vision: MllamaVision) -> int:
    """In the "rows" table layout each padding slot has its own embedding, so none can be merged."""
    padding = vision.max_tiles - real_tiles
    return min(padding, 1) if vision.table_layout == "grid" else padding


def pack_images(
    images: Sequence[TiledImage], spec: MllamaSpec, normalization: Normalization
) -> tuple[ImageInputs, list[ImageTokens]]:
    vision = spec.vision
    tokens = vision.tokens_per_tile
    real_counts = [len(image.pixels) for image in images]
    padding_counts = [distinct_padding_tiles(count, vision) for count in real_counts]
    tiles = sum(real_counts) + sum(padding_counts)
    tile_ids = torch.arange(tiles).split(real_counts + padding_counts)

    located, layouts = [], []
    for real, padding in zip(tile_ids[: len(images)], tile_ids[len(images) :], strict=True):
        copies = (vision.max_tiles - len(real)) // max(len(padding), 1)
        indices = ImageTokens(_token_indices(real, tokens), _token_indices(padding, tokens), copies)
        located.append(indices)
        layouts.append(_lay_out(indices, tiles * tokens + real, tiles * tokens + padding, tokens))
    layouts.sort(key=lambda layout: layout.real)

    order = torch.cat([layout.order for layout in layouts])
    visible_tiles = tiles if spec.switches.early_text_sees_tiles else sum(real_counts)
    inputs = ImageInputs(
        pixels=torch.cat([image.pixels for image in images]),
        normalization=torch.tensor(normalization),
        table_slots=torch.tensor(_table_slots(images, vision)),
        tiles=tiles,
        to_attention_order=order,
        to_tile_order=order.argsort()[: visible_tiles * tokens],
        attention=DenseMetadata(tuple(_groups(layouts))),
    )
    return inputs, located


def _token_indices(tiles: Tensor, tokens: int) -> Tensor:
    return (tiles[:, None] * tokens + torch.arange(tokens)).flatten()


def _lay_out(
    indices: ImageTokens, real_fillers: Tensor, padding_fillers: Tensor, tokens: int
) -> _Layout:
    fillers = -tokens % 8  # never 0: a square plus one is no multiple of 8
    parts = (indices.real, indices.padding, real_fillers, padding_fillers)
    copies = torch.tensor([1, indices.padding_copies, fillers, fillers * indices.padding_copies])
    copies = copies.repeat_interleave(torch.tensor([len(part) for part in parts]))
    if indices.padding_copies > 1:
        return _Layout(torch.cat(parts), len(indices.real), copies)
    # With no padding tile to merge, repeating the few fillers is cheaper than weighting all keys.
    return _Layout(torch.cat(parts).repeat_interleave(copies), len(indices.real), None)


def _groups(layouts: Sequence[_Layout]) -> Iterator[SequenceGroup]:
    """Images with the same number of tiles have the same layout, and form one group."""
    for real, same in groupby(layouts, lambda layout: layout.real):
        first, *others = same
        log_copies = None if first.copies is None else first.copies.float().log()
        yield SequenceGroup(1 + len(others), len(first.order), real, log_copies)


def _table_slots(images: Sequence[TiledImage], vision: MllamaVision) -> list[int]:
    side = vision.max_tiles
    if vision.table_layout == "grid":
        return [
            row * side + column
            for image in images
            for row in range(image.rows)
            for column in range(image.columns)
        ]
    ratios = aspect_ratios(side)
    real: list[int] = []
    padding: list[int] = []
    for image in images:
        first = (ratios.index((image.rows, image.columns)) + 1) * side
        real += range(first, first + len(image.pixels))
        padding += range(first + len(image.pixels), first + side)
    return real + padding
