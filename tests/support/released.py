"""config.json of the released models, as transformers writes it."""

from transformers import MllamaConfig

TEXT_90B = {
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_attention_heads": 64,
    "num_hidden_layers": 100,
    "cross_attention_layers": list(range(3, 100, 5)),
}


def write_released_config(folder, size, tile_size=560):
    text = TEXT_90B if size == "90b" else {}
    config = MllamaConfig(text_config=text, vision_config={"image_size": tile_size})
    config.dtype = "bfloat16"
    config.save_pretrained(folder)
    return folder
