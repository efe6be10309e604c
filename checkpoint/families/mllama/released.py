"""The sizes of Meta's gated releases, as far as they differ from config.json's defaults."""

from typing import Any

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
