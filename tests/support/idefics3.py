"""Tiny random checkpoints that transformers wrote, one like each kind of Idefics3 release."""

from itertools import product

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from tests.support.tiny import randomize

_PARTS = "{% for part in turn.content %}{{ part.get('text', '<image>') }}{% endfor %}"
_CONTENT = "{% if turn.content is string %}{{ turn.content }}{% else %}" + _PARTS + "{% endif %}"
# Like the first releases', it loses content that is a string.
_SMOL = (
    "{% for turn in messages %}{{ turn.role | capitalize }}:"
    "{{ '' if turn.content[0].type == 'image' else ' ' }}"
    "{% for part in turn.content %}{{ '<image>' if part.type == 'image' else part.text }}"
    "{% endfor %}<end_of_utterance>\n{% endfor %}{{ 'Assistant:' if add_generation_prompt }}"
)
_GRANITE = (
    "{% for turn in messages %}<bos>{{ turn.role }}<role>" + _CONTENT + "<end>\n{% endfor %}"
    "{{ '<bos>assistant<role>' if add_generation_prompt }}"
)
_TILE_NAMES = ["<global-img>", *(f"<row_{r}_col_{c}>" for r in range(1, 7) for c in range(1, 7))]
_LLAMA_3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
VARIANTS = {
    "smolvlm": {},
    # Like the 2.2B's, its tile is no whole number of patches.
    "smolvlm2": {"prefix": "SmolVLM", "tile": 18},
    # Its BOS opens every turn.
    "docling": {"tied": True, "template": _GRANITE, "eos": "<end>"},
    # Its tokenizer adds the BOS, and spells the tiles' names out.
    "8b": {"template": _SMOL, "adds_bos": True, "names": [], "rope": _LLAMA_3_ROPE},
}


def write_idefics3(
    folder,
    *,
    prefix="Idefics3",
    template="<bos>" + _SMOL,
    eos="<end_of_utterance>",
    names=_TILE_NAMES,
    tile=16,
    tied=False,
    adds_bos=False,
    rope=None,
    widths=None,
):
    alphabet = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ĊĊ"]
    core = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(alphabet)}, [("Ċ", "Ċ")]))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    usual = ["<fake_token_around_image>", "<image>", "<end_of_utterance>"]
    core.add_special_tokens(["<bos>", "<pad>", "<role>", "<end>", *usual, *names])
    if adds_bos:
        bos = [("<bos>", core.token_to_id("<bos>"))]
        core.post_processor = processors.TemplateProcessing(single="<bos> $A", special_tokens=bos)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<bos>", eos_token=eos, pad_token="<pad>"
    )
    ids = {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("eos", "pad")}
    # TP of 2 and of 3 both divide the heads, and neither the vocabulary nor the MLPs.
    text = {"model_type": "llama", "vocab_size": 305, "hidden_size": 48, "intermediate_size": 55}
    text |= {"num_attention_heads": 12, "num_key_value_heads": 6, "num_hidden_layers": 2}
    text |= {"rope_parameters": rope and dict(rope), **ids}
    vision = {"hidden_size": 24, "intermediate_size": 41, "num_attention_heads": 6}
    vision |= {"num_hidden_layers": 2, "image_size": tile, "patch_size": 4}
    for section, key in product((text, vision), widths or ()):
        section[key] = widths[key]

    def kind(name):
        return getattr(transformers, prefix + name)

    config = kind("Config")(
        text_config=text,
        vision_config=vision,
        image_token_id=core.token_to_id("<image>"),
        tie_word_embeddings=tied,
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = kind("ForConditionalGeneration")(config)
        randomize(model, grid=False)
    model.save_pretrained(folder)
    sizes = {"size": {"longest_edge": 3 * tile}, "max_image_size": {"longest_edge": tile}}
    parts = [kind("ImageProcessor")(**sizes), tokenizer]
    if prefix == "SmolVLM":
        parts.append(kind("VideoProcessor")(**sizes))
    kind("Processor")(*parts, image_seq_len=4, chat_template=template).save_pretrained(folder)
    return folder
