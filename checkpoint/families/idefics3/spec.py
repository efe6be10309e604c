"""Idefics3's own sizes, and the geometries that its runtimes agree on."""

from dataclasses import dataclass, replace
from math import ceil, isqrt
from typing import Self

from checkpoint.errors import CheckpointError
from checkpoint.spec import ModelSpec, VisionSpec

# The tokens that name a tile's row and column go up to 6 x 6.
_MOST_TILES_PER_SIDE = 6
# transformers' image processor scales any longer edge down to this.
LONGEST_EDGE = 4096
# transformers finds a patch's position by comparing fractions in fp32. At these numbers of patches
# per side it rounds some into their neighbour's, on a CPU or a GPU. Larger grids are not surveyed.
_MISNUMBERED_GRIDS = frozenset(
    {19, 25, 29, 31, 38, 40, 41, 43, 47, 49, 50, 54, 55, 58, 59, 61, 62, 67, 68, 71, 72, 73, 74}
    | {76, 77, 80, 82, 83, 84, 86, 87, 93, 94, 97, 98, 99, 100, 101, 103, 107, 108, 109, 110}
    | {111, 113, 115, 116, 118, 121, 122, 123, 124, 127}
    | {20, 36}  # under torch 2.16, whose arange rounds otherwise
)
# vLLM computes the fractions otherwise, and goes wrong at these too.
_MISNUMBERED_BY_VLLM = frozenset(
    {23, 27, 37, 46, 52, 56, 60, 69, 75, 79, 88, 92, 95, 96, 104, 112, 114, 120, 125}
)
_LARGEST_GRID = 128


@dataclass(frozen=True)
class Idefics3Vision(VisionSpec):
    scale_factor: int  # a square of so many patches a side becomes one token of the text
    longest_edge: int  # that an image is scaled to, before it is stretched to whole tiles

    @property
    def text_tokens_per_tile(self) -> int:
        return self.tokens_per_tile // self.scale_factor**2

    @property
    def output_width(self) -> int:
        return self.width * self.scale_factor**2

    @property
    def tile_step(self) -> int:
        return self.patch_size * self.scale_factor

    def tile_size_fault(self, size: int) -> str | None:
        grid = size // self.patch_size
        # A release may leave a margin: the 2.2B has 27 patches of 14 px in 384.
        if size != self.tile_size and (size < self.tile_step or size % self.tile_step):
            return (
                f"is not a positive multiple of {self.tile_step}, the model's patch size of "
                f"{self.patch_size} times its scale_factor of {self.scale_factor}"
            )
        if grid > _LARGEST_GRID:
            return f"has more than the limit of {_LARGEST_GRID} patches a side"
        if grid in _MISNUMBERED_GRIDS:
            return (
                f"gives {grid} patches a side, at which transformers rounds positions wrongly and "
                "other runtimes do not"
            )
        return None

    def serving_fault(self, size: int) -> str | None:
        if (grid := size // self.patch_size) not in _MISNUMBERED_BY_VLLM:
            return None
        return f"gives {grid} patches a side, at which vLLM rounds positions wrongly"

    def resized(self, tile_size: int, max_tiles: int) -> Self:
        resized = super().resized(tile_size, max_tiles)
        if resized == self:
            return self
        most = max(min(_MOST_TILES_PER_SIDE, LONGEST_EDGE // tile_size), 1)
        counts = [side**2 for side in range(1, most + 1)]
        if max_tiles not in counts:
            raise CheckpointError(
                f"max_tiles is {max_tiles}, and this model cuts an image into n x n tiles, with n "
                f"up to {_MOST_TILES_PER_SIDE} and at most {LONGEST_EDGE} px an edge. With tiles "
                f"of {tile_size} px, use one of: {', '.join(map(str, counts))}."
            )
        # A whole number of tiles, as vLLM needs. An unsplit image is squeezed from this size into
        # one tile, so a small one would cost a tall image most of its columns.
        per_side = isqrt(max_tiles) if max_tiles > 1 else ceil(self.longest_edge / self.tile_size)
        return replace(resized, longest_edge=min(per_side, most) * tile_size)


@dataclass(frozen=True)
class Idefics3Spec(ModelSpec):
    family = "idefics3"

    vision: Idefics3Vision

    def rules(self) -> dict[str, object]:
        vision = self.vision
        return super().rules() | {
            "scale_factor does not divide a tile's patches": vision.patches_per_side
            % vision.scale_factor,
            "the image token is outside the vocabulary": self.image_token_id
            not in range(self.text.vocab_size),
        }
