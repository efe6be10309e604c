"""A conversation as the model takes it."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class TiledImage:
    pixels: torch.Tensor  # [rows * columns, 3, tile, tile], uint8, tiles in row-major order
    rows: int
    columns: int


@dataclass(frozen=True)
class Sample:
    tokens: list[int]
    supervised: list[bool]  # per token: whether the loss covers predicting it
    images: list[TiledImage]  # one per image token, in order
