"""The FLOPs of a forward pass: the one count behind padding, bin packing, `auto` and reports."""

from typing import NamedTuple

from checkpoint.spec import ModelSpec, TextSpec


class ImageSizes(NamedTuple):
    """Summed over one sample's images."""

    patches: int  # of real tiles
    encoder_tokens: int  # with class tokens and padding tiles
    encoder_layers: int
    attending_pairs: int  # (query, key) pairs in one encoder layer
    image_states: int  # the projector's outputs
    state_dim: int  # of the projector's input
    projector_weights: int
    cross_layers: int = 0


class Flops(NamedTuple):
    encoder_matmuls: int
    encoder_attention: int
    decoder_matmuls: int  # with the projector
    decoder_attention: int


def decoder_layer_weights(text: TextSpec) -> tuple[int, int]:
    """Parameter counts of one layer: the key and value projections, and all the rest."""
    hidden = text.hidden_size
    kv_weights = 2 * hidden * text.kv_heads * text.head_dim
    return kv_weights, hidden * (2 * text.heads * text.head_dim + 3 * text.intermediate_size)


def count_flops(spec: ModelSpec, tokens: int, images: ImageSizes) -> Flops:
    """Counts matmuls and attention, without the LM head."""
    text, vision, cross = spec.text, spec.vision, images.cross_layers
    hidden, (kv_weights, other_weights) = vision.hidden_size, decoder_layer_weights(text)
    encoder = images.encoder_layers * hidden * (4 * hidden + 2 * vision.intermediate_size)
    patch_embedding = images.patches * 3 * vision.patch_size**2 * hidden
    fusion = images.image_states * (images.projector_weights + cross * kv_weights)
    decoder = (text.layers - cross) * (kv_weights + other_weights)
    if images.image_states:  # text alone skips the cross-attention layers
        decoder += cross * other_weights
    keys = (text.layers - cross) * tokens + 2 * cross * images.patches  # causal attention is half
    past_window = max(tokens - text.sliding_window, 0)
    hidden_pairs = len(text.sliding_layers) * past_window**2
    return Flops(
        2 * (images.encoder_tokens * encoder + patch_embedding),
        4 * images.encoder_layers * images.attending_pairs * hidden,
        2 * (tokens * decoder + fusion),
        2 * (tokens * keys - hidden_pairs) * text.heads * text.head_dim,
    )
