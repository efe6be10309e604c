"""params.json, to and from a MllamaSpec."""

from dataclasses import replace
from math import ceil
from pathlib import Path
from typing import Any

from checkpoint.errors import CheckpointError
from checkpoint.spec import RopeScaling
from checkpoint.storage.files import interpreting
from tiletune.models.mllama.config import MllamaSpec, MllamaText
from tiletune.models.mllama.native.conventions import (
    RELEASED_POSITIONS,
    RELEASED_VISION,
    cross_layer_numbers,
)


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
    # The releases' values where they fit. A multiplier of nearly zero rounds up to any width.
    candidates = [
        (1.3, 4096 if text.hidden_size > 4096 else 1024),
        (1 / text.hidden_size, text.intermediate_size),
    ]
    multiplier, multiple = next(
        (
            pair
            for pair in candidates
            if _intermediate_size(text.hidden_size, *pair) == text.intermediate_size
        ),
        candidates[-1],
    )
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
