"""LLaVA's own sizes."""

from dataclasses import dataclass
from math import isqrt
from typing import Self

from checkpoint.errors import CheckpointError
from checkpoint.spec import ModelSpec, VisionSpec


@dataclass(frozen=True)
class LlavaVision(VisionSpec):
    used_layers: int  # the projector reads the output of the last of these
    # An image is padded to a square with this 8-bit colour. With none, its middle is cut out.
    pad_colour: tuple[int, ...]

    @property
    def tokens_per_tile(self) -> int:
        return 1 + self.text_tokens_per_tile  # the class token comes first

    @property
    def text_tokens_per_tile(self) -> int:
        return self.patches_per_side**2

    def resized(self, tile_size: int, max_tiles: int) -> Self:
        if max_tiles != 1:
            raise CheckpointError(
                f"max_tiles is {max_tiles}, and LLaVA 1.5 sees an image as one tile. "
                "Leave it at 1, and raise the tile size for more detail."
            )
        return super().resized(tile_size, max_tiles)


@dataclass(frozen=True)
class LlavaSpec(ModelSpec):
    family = "llava"

    vision: LlavaVision

    def resized(
        self,
        tile_size: int | None = None,
        max_tiles: int | None = None,
        numerics: str | None = None,
    ) -> Self:
        spec, positions = super().resized(tile_size, max_tiles, numerics), self.text.max_positions
        if (tokens := spec.vision.text_tokens_per_tile) >= positions:
            raise CheckpointError(
                f"Tile size {tile_size} makes {tokens:,} tokens of an image, and the model's "
                f"context holds {positions:,}. Use at most "
                f"{isqrt(positions - 1) * self.vision.patch_size}, or less to leave room for text."
            )
        return spec

    def rules(self) -> dict[str, object]:
        return super().rules() | {
            "vision_feature_layer is past the last": self.vision.used_layers > self.vision.layers,
            "the image token is outside the vocabulary": self.image_token_id
            not in range(self.text.vocab_size),
        }
