"""Tiny random Mllama checkpoints, written by transformers."""

from functools import cache
from importlib.util import find_spec
from pathlib import Path

import llama_models
import torch
from llama_models.llama3.tokenizer import Tokenizer as MetaTokenizer
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import (
    MllamaConfig,
    MllamaForConditionalGeneration,
    MllamaImageProcessor,
    MllamaProcessor,
    PreTrainedTokenizerFast,
)
from transformers.convert_slow_tokenizer import TikTokenConverter

META_PACKAGE = Path(llama_models.__file__).parent
TOKENIZER_MODEL = META_PACKAGE / "llama3" / "tokenizer.model"
PHOTOS = [META_PACKAGE / "resources" / name for name in ("dog.jpg", "pasta.jpeg")]

SPECIAL_TOKENS = [
    f"<|{name}|>"
    for name in (
        *("begin_of_text", "end_of_text", "reserved_special_token_0", "reserved_special_token_1"),
        *("finetune_right_pad_id", "step_id", "start_header_id", "end_header_id"),
        *("eom_id", "eot_id", "python_tag"),
        *(f"reserved_special_token_{index}" for index in range(2, 247)),
        "image",
    )
]

CHAT_TEMPLATE = (
    "{{ bos_token }}{% for turn in messages %}"
    "{{ '<|start_header_id|>' ~ turn.role ~ '<|end_header_id|>\n\n' }}"
    "{% if turn.content is string %}{{ turn.content }}{% else %}"
    "{% for part in turn.content %}{{ '<|image|>' if part.type == 'image' else part.text }}"
    "{% endfor %}{% endif %}<|eot_id|>{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|start_header_id|>assistant<|end_header_id|>\n\n' }}"
    "{% endif %}"
)


@cache
def make_tokenizer(real):
    """Llama 3's tokenizer, or one token per byte with the same special tokens."""
    if real:
        converter = TikTokenConverter(str(TOKENIZER_MODEL), pattern=MetaTokenizer.pat_str)
        core = converter.converted()
    else:
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        core = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(alphabet)}, []))
        core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        core.decoder = decoders.ByteLevel()
    core.add_special_tokens(SPECIAL_TOKENS)
    bos = SPECIAL_TOKENS[0]
    core.post_processor = processors.TemplateProcessing(
        single=f"{bos} $A", special_tokens=[(bos, core.token_to_id(bos))]
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        bos_token=bos,
        eos_token="<|eot_id|>",
        pad_token="<|finetune_right_pad_id|>",
    )


def ratios(max_tiles):
    sides = range(1, max_tiles + 1)
    return [[rows, columns] for rows in sides for columns in sides if rows * columns <= max_tiles]


def make_config(tokenizer, tile_size=28, max_tiles=4, text=None, vision=None):
    token_id = tokenizer.convert_tokens_to_ids
    vision = {
        "hidden_size": 16,
        "intermediate_size": 40,
        "attention_heads": 4,
        "num_hidden_layers": 3,
        "num_global_layers": 1,
        "intermediate_layers_indices": [0, 2],
        "image_size": tile_size,
        "max_num_tiles": max_tiles,
        "supported_aspect_ratios": ratios(max_tiles),
        **(vision or {}),
    }
    taps = len(vision["intermediate_layers_indices"])
    vision["vision_output_dim"] = vision["hidden_size"] * (1 + taps)
    text = {
        "vocab_size": token_id("<|image|>"),
        "hidden_size": 32,
        "intermediate_size": 56,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "num_hidden_layers": 4,
        "cross_attention_layers": [0, 2],
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": [token_id("<|end_of_text|>"), token_id("<|eot_id|>")],
        "pad_token_id": tokenizer.pad_token_id,
        "rope_parameters": {
            "rope_type": "llama3",
            "rope_theta": 500000.0,
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        },
        **(text or {}),
    }
    return MllamaConfig(
        text_config=text, vision_config=vision, image_token_index=token_id("<|image|>")
    )


@torch.no_grad()
def randomize(model, grid):
    """Open every gate and move every norm and bias, so that each tensor affects the output."""
    vision = model.config.vision_config
    for name, parameter in model.named_parameters():
        if parameter.shape == (1,):
            parameter.uniform_(0.3, 0.8)
        elif "norm" in name and name.endswith("weight"):
            parameter.uniform_(0.7, 1.3)
        elif "embed" in name and "patch" not in name:
            parameter.normal_(std=0.3)
        else:
            parameter.normal_(std=parameter[0].numel() ** -0.5 if parameter.ndim > 1 else 0.1)
        if grid and "tile_" in name and name.endswith("embedding.weight"):
            tiles = vision.max_num_tiles
            slots = parameter.view(len(parameter), tiles, -1).zero_()
            cells = 0.3 * torch.randn(tiles, tiles, slots.shape[-1])
            for index, (rows, columns) in enumerate(vision.supported_aspect_ratios, start=1):
                slots[index, : rows * columns] = cells[:rows, :columns].flatten(0, 1)


def write_checkpoint(
    folder,
    *,
    grid=True,
    real_tokenizer=False,
    dtype=torch.float32,
    shard_size="5GB",
    seed=0,
    **sizes,
):
    """`grid=False` gives tile tables whose rows fit no grid. `sizes` go to make_config."""
    tokenizer = make_tokenizer(real_tokenizer)
    config = make_config(tokenizer, **sizes)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = MllamaForConditionalGeneration(config)
        randomize(model, grid)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    side = config.vision_config.image_size
    images = MllamaImageProcessor(
        size={"height": side, "width": side},
        max_image_tiles=config.vision_config.max_num_tiles,
        image_mean=[0.48145466, 0.4578275, 0.40821073],
        image_std=[0.26862954, 0.26130258, 0.27577711],
    )
    MllamaProcessor(images, tokenizer, chat_template=CHAT_TEMPLATE).save_pretrained(folder)
    return Path(folder)


def released_template(name):
    """TRL ships a copy of each release's chat template."""
    return (
        Path(find_spec("trl").origin)
        .with_name("chat_templates")
        .joinpath(f"{name}.jinja")
        .read_text()
    )
