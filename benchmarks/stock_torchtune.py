"""torchtune's own model, at the sizes of a spec."""

from typing import Any

from torchtune.models.llama3_2_vision import llama3_2_vision_decoder, llama3_2_vision_encoder
from torchtune.modules.model_fusion import DeepFusionModel

from tiletune.models.mllama.config import ADDED_TOKENS, MllamaSpec


def stock_model(spec: MllamaSpec) -> Any:
    text, vision = spec.text, spec.vision
    encoder = llama3_2_vision_encoder(
        patch_size=vision.patch_size,
        num_heads=vision.heads,
        clip_embed_dim=vision.hidden_size,
        clip_num_layers=vision.layers,
        clip_hidden_states=list(vision.taps),
        num_layers_projection=vision.global_layers,
        decoder_embed_dim=text.hidden_size,
        tile_size=vision.tile_size,
    )
    decoder = llama3_2_vision_decoder(
        vocab_size=text.vocab_size,
        num_layers=text.layers - len(text.cross_layers),
        fusion_interval=4,
        num_special_tokens=ADDED_TOKENS,
        num_heads=text.heads,
        num_kv_heads=text.kv_heads,
        embed_dim=text.hidden_size,
        max_seq_len=text.max_positions,
        encoder_max_seq_len=vision.max_tiles * vision.tokens_per_tile,
        intermediate_dim=text.intermediate_size,
    )
    return DeepFusionModel(decoder, encoder, decoder_trainable=True, encoder_trainable=True)
