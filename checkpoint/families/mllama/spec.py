"""Mllama's own sizes, and its arrangements of tiles."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, Self

from checkpoint.source import Description
from checkpoint.spec import ModelSpec, Numerics, TextSpec, VisionSpec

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
class MllamaText(TextSpec):
    cross_layers: tuple[int, ...]  # among `layers`, which counts both kinds


@dataclass(frozen=True)
class MllamaVision(VisionSpec):
    global_layers: int = field(metadata={"least": 0})
    taps: tuple[int, ...]  # local layers whose state joins the output; see Switches
    # "grid" holds the tile tables as [max_tiles, max_tiles, ...]. "rows" holds one row per
    # aspect-ratio id, [ids, max_tiles, ...], for checkpoints whose rows fit no single grid.
    table_layout: TableLayout = "grid"
    # False when the source held only the grid's used_cells. The others are then zero.
    all_cells_known: bool = False

    @property
    def tokens_per_tile(self) -> int:
        return self.patches_per_side**2 + 1

    @property
    def output_width(self) -> int:
        return self.width * (1 + len(self.taps))


class Switches(NamedTuple):
    """Where Mllama's runtimes compute different functions from the same weights."""

    taps_outputs: bool  # of a vision layer, or else its input
    early_text_sees_tiles: bool  # text before the first image attends to all, padding included
    masks_images: bool  # or else all text sees all tiles, and gets the cross layers' MLP


_PRESETS: dict[Numerics, Switches] = {
    "transformers": Switches(taps_outputs=True, early_text_sees_tiles=True, masks_images=True),
    "transformers-4.54": Switches(False, early_text_sees_tiles=True, masks_images=True),
    "meta": Switches(False, early_text_sees_tiles=False, masks_images=True),
    "sglang": Switches(False, early_text_sees_tiles=True, masks_images=False),
}


@dataclass(frozen=True)
class MllamaSpec(ModelSpec):
    family = "mllama"
    known_numerics = tuple(_PRESETS)

    text: MllamaText
    vision: MllamaVision

    @property
    def switches(self) -> Switches:
        return _PRESETS[self.numerics]

    @classmethod
    def of(cls, description: Description) -> Self:
        assert isinstance(description.spec, cls)
        return description.spec

    def with_tables(self, layout: TableLayout, all_cells_known: bool = False) -> Self:
        vision = replace(self.vision, table_layout=layout, all_cells_known=all_cells_known)
        return replace(self, vision=vision)

    def to_json(self) -> dict[str, Any]:
        """Exactly the fields of format version 1, in which no family means this one."""
        stated = super().to_json()
        return {key: stated[key] for key in ("text", "vision", "image_token_id", "numerics")}

    def rules(self) -> dict[str, object]:
        text, vision = self.text, self.vision
        return super().rules() | {
            "a cross-attention layer is out of range": set(text.cross_layers)
            - set(range(text.layers)),
            "a vision tap is out of range": set(vision.taps) - set(range(vision.layers)),
        }
