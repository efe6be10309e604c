"""Images as grids of patches, each with its own shape, for an encoder that has no fixed tile.

A tile is then the square of patches that merge into one token. Patches are ordered tile by tile.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from checkpoint.spec import VisionSpec
from tiletune.data.sample import Normalization, TiledImage
from tiletune.models.common.attention import (
    DenseMetadata,
    SequenceGroup,
    VarlenMetadata,
    varlen_metadata,
)

# From this many patches on, attention is much of an image's cost, and is worth a call of its own
# to cuDNN's faster dense kernel. Smaller images share one varlen call, whose shapes can recur.
DENSE_PATCHES = 2048


@dataclass(frozen=True)
class PatchGrids:
    pixels: Tensor  # [tiles, 3, side, side], uint8
    normalization: Tensor  # [2, 3]: scale and shift per channel
    coordinates: Tensor  # each patch's row and column in its image, [patches, 2]
    grid_sizes: Tensor  # the rows and columns of each patch's image, [patches, 2]
    attention: VarlenMetadata | DenseMetadata  # each image attends to itself

    @classmethod
    def of(
        cls, images: Sequence[TiledImage], normalization: Normalization, vision: VisionSpec
    ) -> Self:
        side = vision.patches_per_side
        lengths = [len(image.pixels) * vision.tokens_per_tile for image in images]
        sizes = side * torch.tensor([(image.rows, image.columns) for image in images])
        in_tile = grid_coordinates(side, side)
        corners = torch.cat([grid_coordinates(image.rows, image.columns) for image in images])
        return cls(
            torch.cat([image.pixels for image in images]),
            torch.tensor(normalization),
            (side * corners[:, None] + in_tile).flatten(0, 1),
            sizes.repeat_interleave(torch.tensor(lengths), dim=0),
            _attention(lengths),
        )

    def interpolated(self, table: Tensor, side: int) -> Tensor:
        """A [side * side, hidden_size] table, resized to each image's grid: [patches, hidden_size].

        This is bilinear interpolation with aligned corners. As a gather it takes every grid in one
        call, and reads their sizes from a tensor, so one CUDA graph serves images of any shape.
        """
        source = self.coordinates * (side - 1.0) / (self.grid_sizes - 1).clamp(min=1)
        low, fraction = source.long(), source.frac()
        rows, columns = torch.stack([low, (low + 1).clamp(max=side - 1)], dim=2).unbind(1)
        down, across = torch.stack([1 - fraction, fraction], dim=2).unbind(1)  # [patches, 2]
        corners = (side * rows[:, :, None] + columns[:, None]).flatten(1)  # [patches, 4]
        weights = (down[:, :, None] * across[:, None]).flatten(1)
        return (F.embedding(corners, table) * weights[:, :, None]).sum(1).to(table.dtype)


def dense_length(patches: int) -> int | None:
    """The `image_kind` of an image with so many patches."""
    return patches if patches >= DENSE_PATCHES else None


def _attention(lengths: Sequence[int]) -> VarlenMetadata | DenseMetadata:
    if not all(map(dense_length, lengths)):
        return varlen_metadata([(length, length) for length in lengths], causal=False)
    # One call for each image, so that cuDNN plans a length once, whatever its neighbours are.
    return DenseMetadata(tuple(SequenceGroup(1, length, real=length) for length in lengths))


def grid_coordinates(rows: int, columns: int) -> Tensor:
    """Row by row, [rows * columns, 2]."""
    return torch.cartesian_prod(torch.arange(rows), torch.arange(columns))
