"""The spec of a torchtune state dict, whose sizes torchtune keeps in code and not in a file."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from checkpoint.errors import CheckpointError
from checkpoint.families.mllama.spec import MllamaSpec, MllamaText
from checkpoint.formats.native.conventions import (
    RELEASED_POSITIONS,
    RELEASED_VISION,
    cross_layer_numbers,
    differing_fields,
    self_layers_before,
)
from checkpoint.spec import RopeScaling
from checkpoint.storage.regions import Region


def spec_from_shapes(stored: Mapping[str, Region], path: Path) -> MllamaSpec:
    """Shapes state neither the vision heads nor the taps, so the tower must be the released one."""
    try:
        text = _text_from_shapes(stored)
        width = stored["encoder.clip.cls_token_embedding.weight"].shape[0]
    except (KeyError, ValueError, IndexError, ZeroDivisionError) as error:
        raise CheckpointError(
            f"{path} is not a whole Llama 3.2 Vision state dict ({error!r}). "
            "Save the full model, with any adapter merged."
        ) from error
    layers = len(_numbers(stored, r"encoder\.clip\.layers\.(\d+)\."))
    if (width, layers) != (RELEASED_VISION.width, RELEASED_VISION.layers):
        raise CheckpointError(
            f"{path} holds a vision encoder of another size than the released one, and torchtune's "
            "files do not state its heads or taps. Put the model's config.json beside it."
        )
    return MllamaSpec(text, RELEASED_VISION, image_token_id=text.vocab_size, numerics="meta")


def _text_from_shapes(stored: Mapping[str, Region]) -> MllamaText:
    hosts = _numbers(stored, r"decoder\.layers\.(\d+)\.fusion_layer\.")
    cross = f"decoder.layers.{min(hosts, default=0)}.fusion_layer"
    vocab_size, width = stored["decoder.output.weight"].shape
    [head_dim] = stored[f"{cross}.attn.q_norm.scale"].shape
    return MllamaText(
        vocab_size=vocab_size,
        width=width,
        mlp_width=stored[f"{cross}.mlp.w1.weight"].shape[0],
        heads=width // head_dim,
        kv_heads=stored[f"{cross}.attn.k_proj.weight"].shape[0] // head_dim,
        layers=len(_numbers(stored, r"decoder\.layers\.(\d+)\.")) + len(hosts),
        cross_layers=cross_layer_numbers(hosts),
        norm_eps=1e-5,
        rope_theta=500000.0,
        rope_scaling=RopeScaling(),
        max_positions=RELEASED_POSITIONS,
    )


def _numbers(stored: Mapping[str, Region], pattern: str) -> list[int]:
    return sorted({int(match[1]) for key in stored if (match := re.match(pattern, key))})


def beyond_torchtune(spec: MllamaSpec) -> list[str]:
    """The fields of `spec` that torchtune's encoder and decoder builders have no argument for."""
    text, vision = spec.text, spec.vision
    interval = self_layers_before(min(text.cross_layers, default=text.layers), text) + 1
    hosts = range(interval - 1, text.layers - len(text.cross_layers), interval)
    built_text = replace(
        text, cross_layers=cross_layer_numbers(hosts), norm_eps=1e-5, rope_scaling=RopeScaling()
    )
    built_vision = replace(vision, mlp_width=4 * vision.width, norm_eps=1e-5)
    return differing_fields(text, built_text) + differing_fields(vision, built_vision)
