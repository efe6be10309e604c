"""Every size of an Mllama model, as its checkpoint states them."""

from dataclasses import asdict, dataclass, fields, replace
from typing import Any, Literal, Self, get_args

from checkpoint.errors import CheckpointError

Numerics = Literal["transformers", "meta"]
TableLayout = Literal["grid", "rows"]
Cell = tuple[int, int]

# The embedding has this many rows beyond the LM head. The first is the image token.
ADDED_TOKENS = 8


def aspect_ratios(max_tiles: int) -> list[tuple[int, int]]:
    """Every (rows, columns) of at most `max_tiles` tiles. Hugging Face's id is the index plus 1."""
    sides = range(1, max_tiles + 1)
    return [(rows, columns) for rows in sides for columns in sides if rows * columns <= max_tiles]


def used_cells(max_tiles: int) -> tuple[Cell, ...]:
    """The grid cells that some aspect ratio reads."""
    return tuple((rows - 1, columns - 1) for rows, columns in aspect_ratios(max_tiles))


def unused_cells(max_tiles: int) -> list[Cell]:
    sides, used = range(max_tiles), used_cells(max_tiles)
    return [(row, column) for row in sides for column in sides if (row, column) not in used]


def slots_of_cells(max_tiles: int) -> dict[Cell, list[Cell]]:
    """For each used cell, every (aspect-ratio id, slot) at which Hugging Face repeats it."""
    slots: dict[Cell, list[Cell]] = {cell: [] for cell in used_cells(max_tiles)}
    for ratio_id, (rows, columns) in enumerate(aspect_ratios(max_tiles), start=1):
        for slot in range(rows * columns):
            slots[divmod(slot, columns)].append((ratio_id, slot))
    return slots


@dataclass(frozen=True)
class RopeScaling:
    """Llama 3's stretch of the low rotary frequencies."""

    factor: float = 8.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_positions: int = 8192


@dataclass(frozen=True)
class TextSpec:
    vocab_size: int  # rows of the LM head
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    layers: int  # self-attention and cross-attention layers together
    cross_layers: tuple[int, ...]
    norm_eps: float
    rope_theta: float
    rope_scaling: RopeScaling | None
    max_positions: int

    @property
    def head_width(self) -> int:
        return self.width // self.heads


@dataclass(frozen=True)
class VisionSpec:
    width: int
    mlp_width: int
    heads: int
    layers: int
    global_layers: int
    taps: tuple[int, ...]  # local layers whose state joins the output; see ModelSpec.numerics
    norm_eps: float
    patch_size: int
    tile_size: int
    max_tiles: int
    # "grid" holds the tile tables as [max_tiles, max_tiles, ...]. "rows" holds one row per
    # aspect-ratio id, [ids, max_tiles, ...], for checkpoints whose rows fit no single grid.
    table_layout: TableLayout = "grid"
    # False when the source held only the grid's used_cells. The others are then zero.
    all_cells_known: bool = False

    @property
    def patches_per_side(self) -> int:
        return self.tile_size // self.patch_size

    @property
    def tokens_per_tile(self) -> int:
        return self.patches_per_side**2 + 1

    @property
    def output_width(self) -> int:
        return self.width * (1 + len(self.taps))


@dataclass(frozen=True)
class ModelSpec:
    text: TextSpec
    vision: VisionSpec
    image_token_id: int
    # "transformers" taps each layer's output, and lets text before the first image attend to
    # every tile. "meta" taps each layer's input, and leaves that text alone.
    numerics: Numerics

    def resized(self, tile_size: int | None = None, max_tiles: int | None = None) -> Self:
        """The same model at another geometry. None keeps the current value."""
        vision = self.vision
        tile_size = vision.tile_size if tile_size is None else tile_size
        max_tiles = vision.max_tiles if max_tiles is None else max_tiles
        patch = vision.patch_size
        if tile_size != vision.tile_size and (tile_size < patch or tile_size % patch):
            below = max(tile_size // patch, 1) * patch
            raise CheckpointError(
                f"Tile size {tile_size} is not a positive multiple of the model's patch size, "
                f"{patch}. Use {below} or {below + patch}."
            )
        if max_tiles < 1:
            raise CheckpointError(f"max_tiles is {max_tiles}. Use 1 or more.")
        return replace(self, vision=replace(vision, tile_size=tile_size, max_tiles=max_tiles))

    def with_tables(self, layout: TableLayout, all_cells_known: bool = False) -> Self:
        vision = replace(self.vision, table_layout=layout, all_cells_known=all_cells_known)
        return replace(self, vision=vision)

    def check(self) -> None:
        """Raise ValueError if no model has these sizes."""
        text, vision = self.text, self.vision
        for part, sizes in (("text", text), ("vision", vision)):
            for field in fields(sizes):
                size, least = getattr(sizes, field.name), int(field.name != "global_layers")
                if field.type is int and (type(size) is not int or size < least):
                    raise ValueError(f"the {part} model's {field.name} is {size!r}")
        rules = {
            "the text heads do not divide the width": text.width % text.heads,
            "the key-value heads do not divide the heads": text.heads % text.kv_heads,
            "the vision heads do not divide the width": vision.width % vision.heads,
            "a tile is smaller than a patch": vision.tile_size < vision.patch_size,
            "a cross-attention layer is out of range": set(text.cross_layers)
            - set(range(text.layers)),
            "a vision tap is out of range": set(vision.taps) - set(range(vision.layers)),
            f"numerics is {self.numerics!r}": self.numerics not in get_args(Numerics),
        }
        for fault, broken in rules.items():
            if broken:
                raise ValueError(fault)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, stated: dict[str, Any]) -> Self:
        text, vision = dict(stated["text"]), dict(stated["vision"])
        text["cross_layers"] = tuple(text["cross_layers"])
        text["rope_scaling"] = text["rope_scaling"] and RopeScaling(**text["rope_scaling"])
        vision["taps"] = tuple(vision["taps"])
        return cls(
            TextSpec(**text), VisionSpec(**vision), stated["image_token_id"], stated["numerics"]
        )
