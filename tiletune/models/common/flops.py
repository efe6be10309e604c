"""The matrix work of the layers that families share, in multiply-adds."""

from typing import NamedTuple

from checkpoint.spec import TextSpec, VisionSpec


class ImageSizes(NamedTuple):
    encoder_tokens: int
    encoder_layers: int
    image_states: int  # the projector's rows
    state_dim: int  # of its input
    cross_layers: int = 0


def decoder_layer_weights(text: TextSpec) -> tuple[int, int]:
    """Those of the keys and values, and all others."""
    kv_weights = 2 * text.hidden_size * text.kv_heads * text.head_dim
    return kv_weights, 2 * text.hidden_size**2 + 3 * text.hidden_size * text.intermediate_size


def decoder_layer_products(text: TextSpec, tokens: int) -> int:
    return tokens * (sum(decoder_layer_weights(text)) + tokens * text.hidden_size)


def encoder_layer_products(vision: VisionSpec, rows: int, attending_pairs: int) -> int:
    weights = 4 * vision.hidden_size**2 + 2 * vision.hidden_size * vision.intermediate_size
    return rows * weights + 2 * attending_pairs * vision.hidden_size
