"""A tiny random checkpoint that transformers wrote, with LLaVA 1.5's settings."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from tests.support.runs import stored_tensors
from tests.support.tiny import randomize

# It writes what the released one does: images first, a space after each text, and no stop token.
TEMPLATE = (
    "{% for turn in messages %}{% if turn.role != 'system' %}{{ turn.role | upper }}: {% endif %}"
    "{% for part in turn.content if part.type == 'image' %}<image>{{ '\\n' }}{% endfor %}"
    "{% for part in turn.content if part.type == 'text' %}{{ part.text ~ ' ' }}{% endfor %}"
    "{% endfor %}{{ 'ASSISTANT:' if add_generation_prompt }}"
)
_MERGES = [("▁", "A"), ("▁", "U"), ("▁U", "S"), ("▁", "a"), ("▁", "▁"), ("o", "n"), ("▁", "on")]


def sentencepiece(legacy):
    """Llama 2's kind: a space before the text, and bytes for what it has no piece for."""
    letters = [chr(code) for code in range(33, 127)]
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *letters]
    vocabulary = {piece: index for index, piece in enumerate([*pieces, *map("".join, _MERGES)])}
    core = Tokenizer(models.BPE(vocabulary, _MERGES, unk_token="<unk>", byte_fallback=True))
    if legacy:  # a space after every special token too
        core.normalizer = normalizers.Sequence(
            [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        )
    else:
        core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    core.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)])
    core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    core.add_special_tokens(["<unk>", "<s>", "</s>", "<image>", "<pad>"])
    named = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, **named)


def write_llava(folder, *, legacy=False, pads=False, width=64):
    tokenizer = sentencepiece(legacy)
    sizes = {"hidden_size": width, "intermediate_size": 2 * width, "num_attention_heads": 4}
    text = {"model_type": "llama", "vocab_size": 367, "num_hidden_layers": 2, "rms_norm_eps": 1e-5}
    vision = {"model_type": "clip_vision_model", "num_hidden_layers": 3}
    config = transformers.LlavaConfig(
        text_config=text | sizes,
        vision_config=vision | sizes | {"image_size": 28, "patch_size": 14},
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
        image_seq_length=4,
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = transformers.LlavaForConditionalGeneration(config)
        randomize(model, grid=False)
    model.save_pretrained(folder)
    square = {"size": {"shortest_edge": 28}, "crop_size": {"height": 28, "width": 28}}
    kind = transformers.LlavaImageProcessor if pads else transformers.CLIPImageProcessor
    transformers.LlavaProcessor(
        kind(**square, do_pad=pads),
        tokenizer,
        patch_size=14,
        vision_feature_select_strategy="default",
        chat_template=TEMPLATE,
        num_additional_image_tokens=1,
    ).save_pretrained(folder)
    return folder


def as_released(folder):
    """Its tensors, with the level of the vision tower's keys that transformers 5 leaves out."""
    stored = stored_tensors(folder).items()
    return {key.replace("tower.", "tower.vision_model."): tensor for key, tensor in stored}
