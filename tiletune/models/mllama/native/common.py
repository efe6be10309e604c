"""What Meta's and torchtune's folders have in common: params.json, and their tensors' layout.

Self-attention and cross-attention layers are numbered separately, the added tokens have their own
embedding, the tile tables are grids, and RoPE pairs are interleaved in the q and k weights.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from math import ceil, isqrt
from pathlib import Path
from typing import Any

import torch

from checkpoint.errors import CheckpointError
from checkpoint.formats.native import SIDECAR
from checkpoint.keys import EMBEDDING
from checkpoint.source import Description, SegmentSource, Source
from checkpoint.spec import RopeScaling
from checkpoint.storage.files import interpreting, read_settings, settings_bytes
from checkpoint.storage.regions import Region, Segment, Segments
from tiletune.distributed.collectives import all_or_none
from tiletune.distributed.shards import Shape, full_slices
from tiletune.models.mllama.config import (
    ADDED_TOKENS,
    MllamaSpec,
    MllamaText,
    MllamaVision,
    parse_config,
)
from tiletune.models.mllama.tile_tables import unused_cells_are_zero

ADDED_ROWS = "decoder.added_tokens.weight"
# The encoder that Meta and torchtune hard-code: the defaults of config.json, at 560 px.
RELEASED_VISION = parse_config({"vision_config": {"image_size": 560}}).vision
RELEASED_POSITIONS = 131072
_VERSION = 1


def open_with(reader: Callable[[Description], SegmentSource], description: Description) -> Source:
    """Collective. Only the weights show whether the grid's unused cells hold anything."""
    with all_or_none():
        source = reader(description)
    known = not unused_cells_are_zero(source)
    spec = MllamaSpec.of(description).with_tables("grid", all_cells_known=known)
    return SegmentSource(replace(description, spec=spec), source.segments)


def native_shapes(spec: MllamaSpec) -> dict[str, Shape]:
    text = spec.text
    split = {
        EMBEDDING: (text.vocab_size, text.hidden_size),
        ADDED_ROWS: (ADDED_TOKENS, text.hidden_size),
    }
    from tiletune.models.registry import tensor_shapes  # which imports this module

    return tensor_shapes(spec) | split


def native_dtype(name: str, dtypes: Mapping[str, torch.dtype]) -> torch.dtype:
    return dtypes[EMBEDDING if name == ADDED_ROWS else name]


def self_layers_before(index: int, text: MllamaText) -> int:
    return index - sum(cross < index for cross in text.cross_layers)


def cross_layer_numbers(hosts: Sequence[int]) -> tuple[int, ...]:
    """The numbers of the cross layers that run just before these self-attention layers."""
    return tuple(host + earlier for earlier, host in enumerate(sorted(hosts)))


def with_stored_geometry(spec: MllamaSpec, key: str, grid: Region | None) -> MllamaSpec:
    """Take the tile size and count from the stored table's shape.

    Meta and torchtune resize as they load, so the settings beside their weights can be stale.
    """
    if grid is None:
        return spec  # the check of the keys reports it
    tokens = grid.shape[2] if len(grid.shape) == 4 else 0
    patches = isqrt(max(tokens - 1, 1))
    if tokens != patches**2 + 1:
        raise CheckpointError(
            f"{key} in {grid.path} has shape {list(grid.shape)}, which is no grid of square "
            "tiles. Use the weights of a Llama 3.2 Vision model."
        )
    vision = replace(spec.vision, max_tiles=grid.shape[0], table_layout="grid")
    if patches != vision.patches_per_side:
        vision = replace(vision, tile_size=patches * vision.patch_size)
    return replace(spec, vision=vision)


def joined_segments(native: Mapping[str, Sequence[Segment]], text: MllamaText) -> Segments:
    """Map segments to tiletune's layout: append the added tokens, and de-interleave q and k."""
    segments = {name: list(parts) for name, parts in native.items()}
    for segment in segments.pop(ADDED_ROWS):
        rows, columns = segment.slices
        moved = slice(rows.start + text.vocab_size, rows.stop + text.vocab_size)
        segments[EMBEDDING].append(Segment((moved, columns), segment.copies))
    for index in set(range(text.layers)) - set(text.cross_layers):
        for name in (f"decoder.layers.{index}.attn.{kind}_proj.weight" for kind in "qk"):
            segments[name] = [half for part in segments[name] for half in _halves(part, text)]
    return segments


def _halves(segment: Segment, text: MllamaText) -> list[Segment]:
    """A head's first half is its even stored rows, and its second half the odd ones."""
    rows, columns = segment.slices
    head, half = text.head_dim, text.head_dim // 2
    return [
        Segment(
            (slice(rows.start + top + odd * half, rows.start + top + (odd + 1) * half), columns),
            tuple(region[(slice(top + odd, top + head, 2),)] for region in segment.copies),
        )
        for top in range(0, rows.stop - rows.start, head)
        for odd in (0, 1)
    ]


def whole_segment(*copies: Region) -> Segment:
    return Segment(full_slices(copies[0].shape), copies)


def differing_fields(
    ours: MllamaText | MllamaVision, theirs: MllamaText | MllamaVision
) -> list[str]:
    part = "text" if isinstance(ours, MllamaText) else "vision"
    ignored = ("max_positions", "tile_size", "all_cells_known")
    return [
        f"{part}.{field}"
        for field, value in vars(ours).items()
        if field not in ignored and value != getattr(theirs, field)
    ]


def write_sidecar(folder: Path, spec: MllamaSpec) -> None:
    if spec.vision.table_layout == "rows":
        raise CheckpointError(
            "The meta and torchtune formats hold one grid of tile positions, and this model's rows "
            "for the aspect ratios fit none, as happens when transformers trains them. Convert "
            "with --average-rows, which changes the model, or use hf or dcp, which keep it exactly."
        )
    (folder / SIDECAR).write_bytes(settings_bytes({"version": _VERSION, "spec": spec.to_json()}))


def read_sidecar(folder: Path) -> MllamaSpec | None:
    path = folder / SIDECAR
    if not path.exists():
        return None
    content = read_settings(path)
    if content.get("version") != _VERSION:
        raise CheckpointError(
            f"{path} has version {content.get('version')}, and this tiletune reads {_VERSION}. "
            "Upgrade tiletune."
        )
    with interpreting(path):
        spec = MllamaSpec.from_json(content["spec"])
        spec.check()
    return spec


def spec_from_params(params: dict[str, Any], path: Path) -> MllamaSpec:
    """The model that Meta's code builds from these settings."""
    if "vision_chunk_size" not in params:
        raise CheckpointError(
            f"{path} describes a text-only model. Use a Llama 3.2 Vision checkpoint."
        )
    with interpreting(path):
        spec = parse_params(params)
        spec.check()
    return spec


def parse_params(params: dict[str, Any]) -> MllamaSpec:
    # The earliest release states the number of cross layers in a nested form.
    nested = params.get("vision_model", {}).get("cross_attention_adapter", {})
    crosses = nested.get("num_layers") or params["vision_num_cross_attention_layers"]
    layers = params["n_layers"]
    hosts = range(layers - 1, -1, -ceil(layers / crosses))[:crosses] if crosses else range(0)
    text = MllamaText(
        vocab_size=params["vocab_size"],
        hidden_size=params["dim"],
        intermediate_size=_intermediate_size(
            params["dim"], params.get("ffn_dim_multiplier"), params.get("multiple_of", 256)
        ),
        heads=params["n_heads"],
        kv_heads=params.get("n_kv_heads") or params["n_heads"],
        layers=layers + len(hosts),
        cross_layers=cross_layer_numbers(hosts),
        norm_eps=params.get("norm_eps", 1e-5),
        rope_theta=float(params.get("rope_theta", 500000)),
        rope_scaling=RopeScaling() if params.get("use_scaled_rope") else None,
        max_positions=RELEASED_POSITIONS,
    )
    vision = replace(RELEASED_VISION, tile_size=params["vision_chunk_size"])
    return MllamaSpec(text, vision, image_token_id=text.vocab_size, numerics="meta")


def params_from_spec(spec: MllamaSpec) -> dict[str, Any]:
    text = spec.text
    # Use the releases' values if they fit. A tiny multiplier rounds up to any `multiple_of`.
    multiplier, multiple = 1.3, 4096 if text.hidden_size > 4096 else 1024
    if _intermediate_size(text.hidden_size, multiplier, multiple) != text.intermediate_size:
        multiplier, multiple = 1 / text.hidden_size, text.intermediate_size
    return {
        "dim": text.hidden_size,
        "ffn_dim_multiplier": multiplier,
        "multiple_of": multiple,
        "n_heads": text.heads,
        "n_kv_heads": text.kv_heads,
        "n_layers": text.layers - len(text.cross_layers),
        "norm_eps": text.norm_eps,
        "rope_theta": text.rope_theta,
        "use_scaled_rope": text.rope_scaling is not None,
        "vision_chunk_size": spec.vision.tile_size,
        "vision_max_num_chunks": spec.vision.max_tiles,
        "vision_num_cross_attention_layers": len(text.cross_layers),
        "vocab_size": text.vocab_size,
    }


def _intermediate_size(hidden_size: int, multiplier: float | None, multiple: int) -> int:
    unrounded = int(8 * hidden_size // 3 * (multiplier or 1))
    return ceil(unrounded / multiple) * multiple
