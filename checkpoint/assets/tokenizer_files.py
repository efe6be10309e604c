"""Meta's tokenizer.model and Hugging Face's tokenizer.json, each derived from the other."""

import base64
import json
from functools import lru_cache

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors

SPLIT_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# The class name that every version of transformers knows.
TOKENIZER_CLASS = {
    "tokenizer_class": "PreTrainedTokenizerFast",
    "model_input_names": ["input_ids", "attention_mask"],
}
# Their ids follow the ordinary tokens in this order. The image token, last, is beyond the LM head.
SPECIAL_TOKENS = tuple(
    f"<|{name}|>"
    for name in (
        *("begin_of_text", "end_of_text", "reserved_special_token_0", "reserved_special_token_1"),
        *("finetune_right_pad_id", "step_id", "start_header_id", "end_header_id", "eom_id"),
        *("eot_id", "python_tag", *(f"reserved_special_token_{n}" for n in range(2, 247)), "image"),
    )
)


def _byte_symbols() -> dict[int, str]:
    """Byte-level BPE spells a visible byte as itself, and the others from U+0100 upwards."""
    visible = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
    hidden = sorted(set(range(256)) - visible)
    return {byte: chr(byte if byte in visible else 256 + hidden.index(byte)) for byte in range(256)}


def read_ranks(tokenizer_model: bytes) -> dict[bytes, int]:
    """Raises ValueError unless the content is a tiktoken rank file."""
    lines = (line.split() for line in tokenizer_model.splitlines() if line)
    ranks = {base64.b64decode(token, validate=True): int(rank) for token, rank in lines}
    if len(ranks) < 256 or sorted(ranks.values()) != list(range(len(ranks))):
        raise ValueError("some ranks are missing")
    return ranks


@lru_cache(maxsize=1)
def derive_tokenizer_json(tokenizer_model: bytes) -> str:
    symbols = _byte_symbols()
    vocab = {
        token.decode("latin-1").translate(symbols): rank
        for token, rank in read_ranks(tokenizer_model).items()
    }
    # tiktoken merges the adjacent pair with the lowest rank, so every split of a token is a merge.
    merges = sorted(
        (rank, vocab[left], vocab[right], left, right)
        for token, rank in vocab.items()
        for cut in range(1, len(token))
        if (left := token[:cut]) in vocab and (right := token[cut:]) in vocab
    )
    tokenizer = Tokenizer(models.BPE(vocab, [merge[3:] for merge in merges], ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(SPLIT_PATTERN), behavior="isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(SPECIAL_TOKENS))
    bos = SPECIAL_TOKENS[0]
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{bos} $A", pair=f"{bos} $A {bos}:1 $B:1", special_tokens=[(bos, len(vocab))]
    )
    return str(tokenizer.to_str())


def derive_tokenizer_model(tokenizer_json: str) -> bytes | None:
    """None unless the tokenizer is a byte-level BPE, the only kind that a tiktoken file holds."""
    content = json.loads(tokenizer_json)
    if content["model"].get("type") != "BPE":
        return None
    added = {token["content"] for token in content.get("added_tokens", [])}
    byte_of = {symbol: byte for byte, symbol in _byte_symbols().items()}
    vocab = sorted((rank, token) for token, rank in content["model"]["vocab"].items())
    try:
        tokens = [(bytes(map(byte_of.__getitem__, t)), rank) for rank, t in vocab if t not in added]
    except KeyError:
        return None
    return b"".join(b"%s %d\n" % (base64.b64encode(token), rank) for token, rank in tokens)
