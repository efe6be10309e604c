"""A tiny random checkpoint that transformers wrote, with Gemma 3's settings."""

import torch
import transformers

from tests.support.tiny import randomize, released_template

_LETTERS = [chr(code) for code in range(33, 127)]
_MERGES = [("▁", "a"), ("o", "n"), ("▁", "on"), ("e", "r"), ("u", "s"), ("us", "er"), ("i", "t")]
# As in the release, runs of newlines are single tokens, which an image's own newlines join.
_NEWLINES = ["\n" * count for count in range(1, 6)]
_IMAGE_TOKENS = {
    "boi_token": "<start_of_image>",
    "eoi_token": "<end_of_image>",
    "image_token": "<image_soft_token>",
}
_TURN_TOKENS = ["<start_of_turn>", "<end_of_turn>"]


def gemma_tokenizer(more_merges=()):
    merges = [*_MERGES, *more_merges]
    pieces = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", *_TURN_TOKENS, *_NEWLINES]
    pieces += [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", *_LETTERS]
    pieces = dict.fromkeys([*pieces, *(p for pair in merges for p in (*pair, "".join(pair)))])
    tokenizer = transformers.GemmaTokenizer(
        vocab={piece: index for index, piece in enumerate(pieces)},
        merges=merges,
        add_bos_token=True,
        extra_special_tokens=_IMAGE_TOKENS,
    )
    tokenizer.add_tokens(_TURN_TOKENS, special_tokens=True)
    runs = [*_NEWLINES, *(piece for piece in pieces if piece.startswith("▁▁"))]
    tokenizer.add_tokens([transformers.AddedToken(run, normalized=False) for run in runs])
    return tokenizer


def write_gemma3(
    folder, *, width=64, layers=3, window=12, tied=True, dtype=torch.float32, more_merges=()
):
    """Tiles of 4 x 4 patches become 4 tokens. Every third layer has no sliding window."""
    tokenizer = gemma_tokenizer(more_merges)
    token_id = tokenizer.convert_tokens_to_ids
    sizes = {"hidden_size": width, "intermediate_size": 2 * width, "num_attention_heads": 4}
    text = {"vocab_size": len(tokenizer) + 2, "num_hidden_layers": layers, "num_key_value_heads": 2}
    text |= {"head_dim": 32, "query_pre_attn_scalar": 24}  # which differ in the 27B too
    text |= {"sliding_window": window, "sliding_window_pattern": 3}
    text |= {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    vision = {"num_hidden_layers": 2, "image_size": 56, "patch_size": 14, "vision_use_head": False}
    config = transformers.Gemma3Config(
        text_config=text | sizes,
        vision_config=vision | sizes,
        mm_tokens_per_image=4,
        tie_word_embeddings=tied,
        **{f"{name}_index": token_id(token) for name, token in _IMAGE_TOKENS.items()},
    )
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = transformers.Gemma3ForConditionalGeneration(config)
        randomize(model, grid=False)
        # With larger embeddings, a tied head would only repeat the last token.
        model.get_input_embeddings().weight.mul_(width**-0.5)
        for name, weight in model.named_parameters():
            if "norm" in name and "vision_tower" not in name:  # these scale by 1 + weight
                weight.sub_(1)
    model.generation_config.eos_token_id = [tokenizer.eos_token_id, token_id("<end_of_turn>")]
    model.to(dtype).save_pretrained(folder)
    images = transformers.Gemma3ImageProcessor(size={"height": 56, "width": 56})
    template = released_template("gemma3")
    transformers.Gemma3Processor(images, tokenizer, template, 4).save_pretrained(folder)
    return folder
