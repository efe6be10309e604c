"""A model's hyperparameters, as read from its checkpoint. Each family subclasses these."""

import math
from bisect import bisect
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, Self, get_type_hints

from checkpoint.errors import CheckpointError

if TYPE_CHECKING:  # the config reads this module, and must not wait for torch
    from torch import Tensor

Numerics = Literal[
    "transformers", "transformers-4.54", "meta", "sglang", "llama.cpp", "llama.cpp-b9222"
]
ResizeRule = Literal["bilinear", "crop", "wrap"]
ImageFit = Literal["stretch", "pad", "crop", "fold"]
# Sanity limits. Beyond them, a typo would take hours or all memory to fail.
_LARGEST_TILE, _MOST_TILES, _LARGEST_SCALE_FACTOR = 8192, 256, 16
# Format version 1 stores these fields under other names.
_STORED_AS = {"hidden_size": "width", "intermediate_size": "mlp_width"}


class Resolution(NamedTuple):
    """The one number that a sweep varies. A family has a tile size or max_pixels, never both."""

    tile_size: int | None = None
    max_pixels: int | None = None

    @classmethod
    def among(cls, values: Mapping[str, Any], prefix: str = "") -> Self:
        return cls(*(values.get(prefix + name) for name in cls._fields))

    @property
    def title(self) -> str:
        return "max pixels" if self.max_pixels else "tile size"

    @property
    def value(self) -> int | None:
        return self.max_pixels or self.tile_size

    def __str__(self) -> str:
        return f"{self.max_pixels:,} pixels" if self.max_pixels else f"{self.tile_size} px"


@dataclass(frozen=True)
class RopeScaling:
    """Llama 3's rope scaling, which divides the low frequencies by `factor`."""

    factor: float = 8.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_positions: int = 8192

    def share_kept(self, frequencies: "Tensor") -> "Tensor":
        """The unscaled frequency's weight: 1 for high frequencies, 0 for low, linear in between."""
        turns = frequencies * (self.original_positions / (2 * math.pi))
        span = self.high_freq_factor - self.low_freq_factor
        return ((turns - self.low_freq_factor) / span).clamp(0, 1)


@dataclass(frozen=True)
class TextSpec:
    has_qk_norm: ClassVar[bool] = False  # in self-attention
    has_post_norms: ClassVar[bool] = False  # on the outputs of attention and of the MLP
    has_bidirectional_images: ClassVar[bool] = False  # an image's tokens all attend to each other

    vocab_size: int  # rows of the LM head
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    layers: int
    norm_eps: float
    rope_theta: float
    rope_scaling: RopeScaling | None
    max_positions: int

    @property
    def head_dim(self) -> int:
        return self.hidden_size // self.heads

    @property
    def sliding_layers(self) -> tuple[int, ...]:
        """The layers whose queries see only their last `sliding_window` keys."""
        return ()

    @property
    def sliding_window(self) -> int:
        return self.max_positions


@dataclass(frozen=True)
class VisionSpec:
    hidden_size: int
    intermediate_size: int
    heads: int
    layers: int
    norm_eps: float
    patch_size: int
    tile_size: int
    max_tiles: int

    @property
    def head_dim(self) -> int:
        return self.hidden_size // self.heads

    @property
    def patches_per_side(self) -> int:
        return self.tile_size // self.patch_size

    @property
    def tokens_per_tile(self) -> int:
        """The vision encoder's sequence length for one tile."""
        return self.patches_per_side**2

    @property
    def text_tokens_per_tile(self) -> int:
        """Decoder tokens per tile, in a family that puts images into the text sequence."""
        return self.patches_per_side**2

    @property
    def max_pixels(self) -> int | None:
        return None

    @property
    def is_patch_grid(self) -> bool:
        """An image keeps its shape, within max_pixels. A tile is then just one image token."""
        return self.max_pixels is not None

    @property
    def tile_step(self) -> int:
        """Every tile size is a multiple of this."""
        return self.patch_size

    def tile_size_fault(self, size: int) -> str | None:
        """Why `size` is not a valid tile size, or None if it is."""
        if size > _LARGEST_TILE:
            return f"is over the limit of {_LARGEST_TILE}"
        if size != self.tile_size and (size < self.patch_size or size % self.patch_size):
            return f"is not a positive multiple of the model's patch size, {self.patch_size}"
        return None

    def serving_fault(self, size: int) -> str | None:
        """Why not to resize to `size`, though a model that already has that size still opens."""
        return None

    def check_new_size(self, size: int) -> None:
        if size != self.tile_size and not self.is_patch_grid:
            self._refuse(size, self.tile_size_fault(size) or self.serving_fault(size))

    def _refuse(self, size: int, fault: str | None) -> None:
        if fault:
            near = " or ".join(map(str, self.tile_sizes_near(size)))
            raise CheckpointError(f"Tile size {size} {fault}. Use {near}.")

    def tile_sizes_near(self, size: int) -> list[int]:
        """The two nearest valid tile sizes, one on each side if possible."""
        steps = range(self.tile_step, _LARGEST_TILE + 1, self.tile_step)
        others = (other for other in steps if other != size)
        valid = [n for n in others if not (self.tile_size_fault(n) or self.serving_fault(n))]
        above = min(max(bisect(valid, size), 1), len(valid) - 1)
        return valid[above - 1 : above + 1]

    def resized(self, tile_size: int, max_tiles: int) -> Self:
        self._refuse(tile_size, self.tile_size_fault(tile_size))
        if not 1 <= max_tiles <= _MOST_TILES:
            raise CheckpointError(f"max_tiles is {max_tiles}. Use 1 or more, up to {_MOST_TILES}.")
        return replace(self, tile_size=tile_size, max_tiles=max_tiles)

    def with_max_pixels(self, max_pixels: int) -> Self:
        raise CheckpointError(
            "This model sees images as tiles, so it has no max_pixels. Set the tile size instead."
        )


@dataclass(frozen=True)
class MergingVision(VisionSpec):
    """scale_factor x scale_factor patches become one token, by a pixel shuffle or by pooling."""

    scale_factor: int

    @property
    def text_tokens_per_tile(self) -> int:
        return self.tokens_per_tile // self.scale_factor**2

    @property
    def tile_step(self) -> int:
        return self.patch_size * self.scale_factor

    def tile_size_fault(self, size: int) -> str | None:
        grid = size // self.patch_size
        # A release may leave a margin: SmolVLM 2.2B has 27 patches of 14 px in 384.
        has_margin = size != self.tile_size and size % self.patch_size
        if grid < 1 or has_margin or grid % self.scale_factor:
            return (
                f"is not a positive multiple of {self.tile_step}, the patch size of "
                f"{self.patch_size} times a model.scale_factor of {self.scale_factor}"
            )
        return super().tile_size_fault(size)


@dataclass(frozen=True)
class ModelSpec:
    family: ClassVar[str]
    known_numerics: ClassVar[tuple[Numerics, ...]] = ("transformers",)

    text: TextSpec
    vision: VisionSpec
    image_token_id: int
    numerics: Numerics  # which runtime's results to match, where a family's runtimes differ
    tied_head: bool = False  # the embedding serves as the LM head too

    @property
    def scale_factor(self) -> int | None:
        """Patches along a side of one image token, in a family where that can change."""
        return self.vision.scale_factor if isinstance(self.vision, MergingVision) else None

    def with_scale_factor(self, scale_factor: int) -> Self:
        """`resized` then checks it against the tile size."""
        if not isinstance(self.vision, MergingVision):
            raise CheckpointError(
                f"{self.family} models have no scale factor that can change. Leave it out."
            )
        if scale_factor not in range(1, _LARGEST_SCALE_FACTOR + 1):
            raise CheckpointError(
                f"The scale factor is {scale_factor}. Use 1 to {_LARGEST_SCALE_FACTOR}."
            )
        return replace(self, vision=replace(self.vision, scale_factor=scale_factor))

    @property
    def geometry(self) -> dict[str, int]:
        """The config keys that give this model's resolution."""
        names = ("max_pixels",) if self.vision.is_patch_grid else ("tile_size", "max_tiles")
        return {f"model.{name}": getattr(self.vision, name) for name in names}

    @property
    def resolution(self) -> Resolution:
        return Resolution.among(self.geometry, "model.")

    @property
    def geometry_text(self) -> str:
        vision = self.vision
        if vision.is_patch_grid:
            return f"{vision.max_pixels:,} pixels"
        tiles = "tiles" if vision.max_tiles > 1 else "tile"
        return f"{vision.max_tiles} {tiles} of {vision.tile_size} px"

    def with_geometry(self, geometry: Mapping[str, int]) -> Self:
        fields: dict[str, Any] = {key.removeprefix("model."): n for key, n in geometry.items()}
        return self.resized(**fields)

    def resized(
        self,
        tile_size: int | None = None,
        max_tiles: int | None = None,
        numerics: str | None = None,
        max_pixels: int | None = None,
    ) -> Self:
        """The same model at another geometry or numerics. None keeps the current value."""
        vision, numerics = self.vision, numerics or self.numerics
        if numerics not in self.known_numerics:
            raise CheckpointError(
                f"{self.family} models have no {numerics} numerics. "
                f"Use {' or '.join(self.known_numerics)}."
            )
        if not vision.is_patch_grid:
            vision = vision.resized(
                vision.tile_size if tile_size is None else tile_size,
                vision.max_tiles if max_tiles is None else max_tiles,
            )
        elif tile_size is not None or max_tiles is not None:
            raise CheckpointError(
                f"{self.family} models have no tiles. Leave out the tile size and count, and set "
                "model.max_pixels, or --max-pixels."
            )
        if max_pixels is not None:
            vision = vision.with_max_pixels(max_pixels)
        return replace(self, vision=vision, numerics=numerics)

    def check_resize_rule(self, rule: str | None) -> None:
        if rule and self.vision.is_patch_grid:
            raise CheckpointError(
                f"{self.family} models interpolate their position table to each image, and take "
                "no other rule. Leave out model.resize, or --resize."
            )

    def check(self) -> None:
        """Raise ValueError if no model has these sizes."""
        for part, sizes in (("text", self.text), ("vision", self.vision)):
            for field in fields(sizes):
                size, least = getattr(sizes, field.name), field.metadata.get("least", 1)
                if field.type is int and (type(size) is not int or size < least):
                    raise ValueError(f"the {part} model's {field.name} is {size!r}")
        for fault, broken in self.rules().items():
            if broken:
                raise ValueError(fault)

    def rules(self) -> dict[str, object]:
        """Maps each error message to a value that is truthy if the spec has that error."""
        text, vision = self.text, self.vision
        stray_patches = vision.patches_per_side % (self.scale_factor or 1)
        return {
            "the text heads do not divide hidden_size": text.hidden_size % text.heads,
            "the key-value heads do not divide the heads": text.heads % text.kv_heads,
            "the vision heads do not divide hidden_size": vision.hidden_size % vision.heads,
            "a tile is smaller than a patch": vision.tile_size < vision.patch_size,
            "scale_factor does not divide a tile's patches": stray_patches,
            f"numerics is {self.numerics!r}": self.numerics not in self.known_numerics,
        }

    def to_json(self) -> dict[str, Any]:
        stated = asdict(
            self, dict_factory=lambda pairs: {_STORED_AS.get(k, k): v for k, v in pairs}
        )
        return {"family": self.family, **stated}

    @classmethod
    def from_json(cls, stated: dict[str, Any]) -> Self:
        kinds, parts = get_type_hints(cls), {}
        names = {stored: name for name, stored in _STORED_AS.items()}
        for part in ("text", "vision"):
            sizes: dict[str, Any] = {
                names.get(k, k): tuple(v) if isinstance(v, list) else v
                for k, v in stated[part].items()
            }
            if sizes.get("rope_scaling"):
                sizes["rope_scaling"] = RopeScaling(**sizes["rope_scaling"])
            parts[part] = kinds[part](**sizes)
        return cls(**{key: value for key, value in stated.items() if key != "family"} | parts)


@dataclass(frozen=True)
class InlineSpec(ModelSpec):
    """Of a model whose image states replace image tokens in the decoder's input."""

    def rules(self) -> dict[str, object]:
        is_known_token = self.image_token_id in range(self.text.vocab_size)
        return super().rules() | {"the image token is outside the vocabulary": not is_known_token}
