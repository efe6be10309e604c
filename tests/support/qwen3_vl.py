"""A tiny random checkpoint that transformers wrote, with Qwen3-VL's settings, and its sizes."""

import json

import torch
import transformers
from tokenizers import pre_tokenizers

from tests.support.tiny import randomize, released_template

_MERGES = [("Ġ", "a"), ("o", "n"), ("Ġ", "on"), ("e", "r"), ("u", "s"), ("us", "er"), ("Ċ", "Ċ")]
_VISION_TOKENS = {
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}
_SMALL_ENCODER = {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096}
_SMALL_ENCODER |= {"deepstack_visual_indexes": [5, 11, 17]}


def _rope(section):
    rope = {"rope_type": "default", "mrope_interleaved": True, "mrope_section": section}
    return {"rope_scaling": rope, "rope_theta": 5_000_000}


def _released(width, mlp_width, layers, heads, is_small):
    text = {"hidden_size": width, "intermediate_size": mlp_width, "num_hidden_layers": layers}
    text |= {"num_attention_heads": heads, "num_key_value_heads": 8, "head_dim": 128}
    return {
        "model_type": "qwen3_vl",
        "text_config": text | {"max_position_embeddings": 262_144, **_rope([24, 20, 20])},
        "vision_config": {"out_hidden_size": width, **(_SMALL_ENCODER if is_small else {})},
        "tie_word_embeddings": is_small,
    }


# config.json, without what is transformers' default.
RELEASES = {
    "Qwen/Qwen3-VL-2B-Instruct": _released(2048, 6144, 28, 16, is_small=True),
    "Qwen/Qwen3-VL-4B-Instruct": _released(2560, 9728, 36, 32, is_small=True),
    "Qwen/Qwen3-VL-8B-Instruct": _released(4096, 12288, 36, 32, is_small=False),
    "Qwen/Qwen3-VL-32B-Instruct": _released(5120, 25600, 64, 64, is_small=False),
}


def qwen_tokenizer():
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, _MERGES), "<|endoftext|>"]
    tokenizer = transformers.Qwen2Tokenizer(
        vocab={piece: index for index, piece in enumerate(pieces)},
        merges=_MERGES,
        eos_token="<|im_end|>",
    )
    tokenizer.add_tokens(["<|im_start|>", *_VISION_TOKENS.values()], special_tokens=True)
    return tokenizer


def write_qwen3_vl(folder, *, width=64, tied=True, patch_size=4, dtype=torch.float32):
    """A token covers 2 x 2 patches, and an image has 4 to 36 tokens. The table is 5 x 5."""
    tokenizer = qwen_tokenizer()
    token_id = tokenizer.convert_tokens_to_ids
    sizes = {"hidden_size": width, "intermediate_size": 2 * width}
    text = {"vocab_size": len(tokenizer) + 2, "num_hidden_layers": 3, "head_dim": 32}
    text |= {"num_attention_heads": 4, "num_key_value_heads": 2, **_rope([6, 5, 5])}
    vision = {"depth": 3, "num_heads": 4, "patch_size": patch_size, "out_hidden_size": width}
    vision |= {"num_position_embeddings": 25, "deepstack_visual_indexes": [0, 1]}
    config = transformers.Qwen3VLConfig(
        text_config=text | sizes,
        vision_config=vision | sizes,
        tie_word_embeddings=tied,
        **{name: token_id(token) for name, token in _VISION_TOKENS.items()},
    )
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = transformers.Qwen3VLForConditionalGeneration(config)
        randomize(model, grid=False)
    model.generation_config.eos_token_id = [tokenizer.eos_token_id, tokenizer.pad_token_id]
    model.to(dtype).save_pretrained(folder)
    token = (2 * patch_size) ** 2
    pixels = {"patch_size": patch_size, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    size = {"shortest_edge": 4 * token, "longest_edge": 36 * token}
    transformers.Qwen3VLProcessor(
        transformers.Qwen2VLImageProcessor(size=size, **pixels),
        tokenizer,
        transformers.Qwen3VLVideoProcessor(**pixels),
        released_template("qwen3_vl"),
    ).save_pretrained(folder)
    return folder


def released_config(folder, name="Qwen/Qwen3-VL-8B-Instruct"):
    """Enough to plan a run."""
    (folder / "config.json").write_text(json.dumps(RELEASES[name]))
    return folder
