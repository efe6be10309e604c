"""Mllama's sizes and aspect ratios, read from and written to config.json."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, Self

from checkpoint.formats.hf.config import (
    OWN_KEY,
    FieldTable,
    check_fixed,
    read_fields,
    read_rope,
    rope_settings,
)
from checkpoint.source import Description
from checkpoint.spec import ModelSpec, Numerics, TextSpec, VisionSpec

TableLayout = Literal["grid", "rows"]
Cell = tuple[int, int]

# The embedding has this many rows beyond the LM head. The first is the image token.
ADDED_TOKENS = 8
_RELEASED_TAPS = (3, 7, 15, 23, 30)
_TEXT_FIELDS: FieldTable = {
    "vocab_size": ("vocab_size", 128256),
    "hidden_size": ("hidden_size", 4096),
    "intermediate_size": ("intermediate_size", 14336),
    "heads": ("num_attention_heads", 32),
    "kv_heads": ("num_key_value_heads", 8),
    "layers": ("num_hidden_layers", 40),
    "cross_layers": ("cross_attention_layers", (3, 8, 13, 18, 23, 28, 33, 38)),
    "norm_eps": ("rms_norm_eps", 1e-5),
    "max_positions": ("max_position_embeddings", 131072),
}
_VISION_FIELDS: FieldTable = {
    "hidden_size": ("hidden_size", 1280),
    "intermediate_size": ("intermediate_size", 5120),
    "heads": ("attention_heads", 16),
    "layers": ("num_hidden_layers", 32),
    "global_layers": ("num_global_layers", 8),
    "taps": ("intermediate_layers_indices", _RELEASED_TAPS),
    "norm_eps": ("norm_eps", 1e-5),
    "patch_size": ("patch_size", 14),
    "tile_size": ("image_size", 448),
    "max_tiles": ("max_num_tiles", 4),
}
# Settings that a MllamaSpec cannot express, with the only value that Mllama uses.
_FIXED: dict[str, dict[str, Any]] = {
    "text_config": {"hidden_act": "silu"},
    "vision_config": {"hidden_act": "gelu", "num_channels": 3},
}
_TEXT = {
    "11B": {},
    "90B": {
        "hidden_size": 8192,
        "intermediate_size": 28672,
        "num_attention_heads": 64,
        "num_hidden_layers": 100,
        "cross_attention_layers": list(range(3, 100, 5)),
    },
}
_TILE_SIZES = {
    "11B-Vision": 448,
    "11B-Vision-Instruct": 560,
    "90B-Vision": 560,
    "90B-Vision-Instruct": 560,
}
GATED_CONFIGS: dict[str, dict[str, Any]] = {
    f"meta-llama/Llama-3.2-{name}": {
        "model_type": "mllama",
        "text_config": _TEXT[name[:3]],
        "vision_config": {"image_size": tile_size},
    }
    for name, tile_size in _TILE_SIZES.items()
}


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
    taps: tuple[int, ...]  # intermediate_layers_indices: layers whose state joins the output
    # "grid" holds the tile tables as [max_tiles, max_tiles, ...]. "rows" holds one row per
    # aspect-ratio id, [ids, max_tiles, ...], for checkpoints whose rows fit no single grid.
    table_layout: TableLayout = "grid"
    # False when the source held only the grid's used_cells. The others are then zero.
    all_cells_known: bool = False

    @property
    def tokens_per_tile(self) -> int:
        return self.patches_per_side**2 + 1

    @property
    def output_dim(self) -> int:
        return self.hidden_size * (1 + len(self.taps))


class Switches(NamedTuple):
    """Where Mllama's runtimes compute different functions from the same weights."""

    taps_outputs: bool  # a tap takes a vision layer's output. If False, its input
    early_text_sees_tiles: bool  # text before the first image attends to all, padding included
    masks_images: bool  # if False, all text sees all tiles and gets the cross layers' MLP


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


def parse_config(config: dict[str, Any]) -> MllamaSpec:
    text, vision = config.get("text_config") or {}, dict(config.get("vision_config") or {})
    check_fixed(config, _FIXED)
    if "num_attention_heads" in vision:  # an alias that transformers accepts
        vision["attention_heads"] = vision["num_attention_heads"]
    vision["intermediate_layers_indices"] = _own_taps(vision, config.get(OWN_KEY, {}))
    spec = MllamaSpec(
        MllamaText(**read_fields(text, _TEXT_FIELDS), **read_rope(text, 500000.0)),
        MllamaVision(**read_fields(vision, _VISION_FIELDS)),
        config.get("image_token_id", config.get("image_token_index", 128256)),
        config.get(OWN_KEY, {}).get("numerics", "transformers"),
    )
    ratios = [tuple(ratio) for ratio in vision.get("supported_aspect_ratios") or aspect_ratios(4)]
    if ratios != aspect_ratios(spec.vision.max_tiles):
        raise ValueError(
            "supported_aspect_ratios is not the list that the image processor derives from "
            f"max_num_tiles, {spec.vision.max_tiles}"
        )
    return spec


def updated_config(config: dict[str, Any], spec: MllamaSpec) -> dict[str, Any]:
    """`config` with every size stated, in the spellings of transformers 4 and 5."""
    text: dict[str, Any] = {"model_type": "mllama_text_model", **_FIXED["text_config"]}
    vision: dict[str, Any] = {"model_type": "mllama_vision_model", **_FIXED["vision_config"]}
    text |= config.get("text_config") or {}
    vision |= config.get("vision_config") or {}
    text |= {key: getattr(spec.text, field) for field, (key, _) in _TEXT_FIELDS.items()}
    vision |= {key: getattr(spec.vision, field) for field, (key, _) in _VISION_FIELDS.items()}
    vision["vision_output_dim"] = spec.vision.output_dim
    vision["supported_aspect_ratios"] = aspect_ratios(spec.vision.max_tiles)
    text |= rope_settings(spec.text)
    return {
        "architectures": ["MllamaForConditionalGeneration"],
        **config,
        "model_type": "mllama",
        "image_token_index": spec.image_token_id,
        OWN_KEY: {"numerics": spec.numerics, "taps": spec.vision.taps},
        "text_config": text,
        "vision_config": vision,
    }


def _own_taps(vision: dict[str, Any], record: dict[str, Any]) -> Sequence[int]:
    """Undo the lowering by one that makes transformers 4.56 tap the states used in training."""
    key, released = _VISION_FIELDS["taps"][0], _RELEASED_TAPS
    stated: Sequence[int] = vision.get(key, released)
    recorded: Sequence[int] = record.get("taps", released)
    taps_inputs = record.get("numerics", "transformers") != "transformers"
    lowered = taps_inputs and list(stated) == [tap - 1 for tap in recorded]
    return recorded if lowered else stated
