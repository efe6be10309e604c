"""The matrix work of the layers that families share, in multiply-adds."""

from typing import NamedTuple

from checkpoint.spec import TextSpec, VisionSpec


class Extent(NamedTuple):
    encoder_rows: int
    encoder_layers: int
    image_states: int  # the projector's rows
    state_width: int  # of its input
    cross_layers: int = 0


def decoder_layer_weights(text: TextSpec) -> tuple[int, int]:
    """Those of the keys and values, and all others."""
    kv_weights = 2 * text.width * text.kv_heads * text.head_dim
    return kv_weights, 2 * text.width**2 + 3 * text.width * text.mlp_width


def decoder_layer_products(text: TextSpec, tokens: int) -> int:
    return tokens * (sum(decoder_layer_weights(text)) + tokens * text.width)


def encoder_layer_products(vision: VisionSpec, rows: int, attending_pairs: int) -> int:
    weights = 4 * vision.width**2 + 2 * vision.width * vision.mlp_width
    return rows * weights + 2 * attending_pairs * vision.width
