"""KEY=VALUE pairs. The schema's type for the key decides how the value's text is read."""

import difflib
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import is_dataclass
from functools import cache
from typing import Any, get_args, get_origin, get_type_hints

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString

from tiletune.config.schema import Config
from tiletune.errors import UserError

# What transformers, TRL and PEFT call our keys, for "Did you mean" hints.
_OTHER_TRAINERS_KEYS = {
    "learning_rate": "optimizer.lr",
    "warmup_ratio": "optimizer.warmup",
    "lr_scheduler_type": "optimizer.schedule",
    "num_train_epochs": "train.epochs",
    "max_steps": "train.steps",
    "per_device_train_batch_size": "train.micro_batch_size",
    "gradient_accumulation_steps": "train.batch_size",
    "gradient_checkpointing": "train.activation_checkpointing",
    "max_length": "data.max_tokens",
    "max_seq_length": "data.max_tokens",
    "model_name_or_path": "checkpoint.path",
    "dataset_name": "data.path",
    "save_steps": "checkpoint.every",
    "eval_steps": "validation.every",
    "load_in_4bit": "model.quantize",
    "lora_r": "lora.rank",
    "target_modules": "lora.targets",
}
# `${...}` is plain text in these keys, and an interpolation in any other.
_PROMPTS = ("prompt", "system", "caption_prompt")
_QUOTED = r"""'(?:[^'\\]|\\[\s\S])*'|"(?:[^"\\]|\\[\s\S])*\""""
_ITEM = re.compile(rf"{_QUOTED}|(?:\$\{{[^}}]*\}}|[^,\]}}])+")
_FIELD = re.compile(  # name: value, in a section such as {path: a.jsonl, weight: 2}
    rf"\s*(\w+)\s*:\s*({_QUOTED}|\[[^\]]*\]|\{{[^}}]*\}}|(?:\$\{{[^}}]*\}}|[^,}}])*)\s*(?![^,}}])"
)
_SECTION = re.compile(rf"\{{(?:{_FIELD.pattern}(?:,|(?=\}})))*\}}")


@cache
def kind_of(key: str) -> Any:
    """The type of a dotted key, or None if there is no such key."""
    kind: Any = Config
    for name in key.split("."):
        if name.isdigit() and get_origin(kind) is list:
            [kind] = get_args(kind)
        else:
            kind = get_type_hints(kind).get(name) if is_dataclass(kind) else None
    return kind


def is_text(key: str) -> bool:
    return kind_of(key) in (str, str | None)


def known_keys(kind: Any = Config, prefix: str = "") -> Iterator[str]:
    for name, child in get_type_hints(kind).items():
        yield prefix + name
        if is_dataclass(child):
            yield from known_keys(child, f"{prefix}{name}.")


def closest_key(key: str) -> str | None:
    known, name = list(known_keys()), key.split(".")[-1]
    same_name = [other for other in known if other.split(".")[-1] == name]
    close = difflib.get_close_matches(key, same_name or known, n=1, cutoff=0 if same_name else 0.6)
    return _OTHER_TRAINERS_KEYS.get(name) or next(iter(close), None)


def unknown_key(key: str) -> str:
    hint = f"Did you mean {close}? " if (close := closest_key(key)) else ""
    return f"There is no config key {key}. {hint}`tiletune train --show-config` lists them all."


def parse_value(key: str, text: str) -> Any:
    """The VALUE of KEY=VALUE: text, or a list or dict of it. OmegaConf converts it to the type."""
    kind = kind_of(key)
    if kind is None:
        raise UserError(unknown_key(key))
    if get_origin(kind) is list and text[:1] + text[-1:] == "[]":
        pattern, inner = rf"\s*({_SECTION.pattern}|{_ITEM.pattern})\s*(?:,|\Z)", text[1:-1].strip()
        if "".join(item[0] for item in re.finditer(pattern, inner)) != inner:
            raise UserError(f"{key} has a stray bracket or comma. Put such text in quotes.")
        items = re.finditer(pattern, inner)
        return [parse_value(f"{key}.{i}", item[1].strip()) for i, item in enumerate(items)]
    if is_dataclass(kind) and _SECTION.fullmatch(text):
        return {k: parse_value(f"{key}.{k}", v.strip()) for k, v in _FIELD.findall(text[1:-1])}
    if re.fullmatch(_QUOTED, text):
        text = str(OverridesParser.create().parse_override(f"key={text}").value())
    elif text == "null":
        return None
    elif "," in text and not is_text(key) and "${" not in text:
        raise UserError(f"{key} has several values. Give one, or sweep with `train --multirun`.")
    return scalar(key, text)


def scalar(key: str, text: str) -> str:
    """Escapes `text` for OmegaConf, except for an interpolation in a key that is not a prompt."""
    if "${" not in text:
        check_shape(key, str)
    if key.rpartition(".")[2] not in _PROMPTS and re.search(r"(?<!\\)\$\{", text):
        return text
    if text == "???":  # OmegaConf's mark of a missing value, so a resolver must supply it
        return "${oc.select:nothing,'???'}"
    return re.sub(r"(\\*?)\\?\$\{", lambda found: 2 * found[1] + r"\${", text)


def check_shape(key: str, given: type) -> None:
    kind = kind_of(key)
    wanted = dict if is_dataclass(kind) else list if get_origin(kind) is list else str
    if given is not wanted:
        words = {dict: "keys of its own", list: "a list, such as [a, b]", str: "one value"}
        raise UserError(f"{key} takes {words[wanted]}.")


def text_choices(key: str, value: str) -> list[str]:
    """Splits a text key's sweep at commas. A prompt splits only between quoted values."""
    if re.fullmatch(rf"(?:{_QUOTED})(?:,(?:{_QUOTED}))*", value):
        return re.findall(_QUOTED, value)
    if key.rpartition(".")[2] in _PROMPTS:
        return [value]
    return re.findall(r"(?:\$\{[^}]*\}|[^,])+", value) or [value]


def override_of(key: str, value: Any) -> str:
    """The KEY=VALUE that parses back to this Python value."""

    def written(value: Any) -> str:
        if isinstance(value, Mapping):
            return "{" + ",".join(f"{name}:{written(v)}" for name, v in value.items()) + "}"
        if isinstance(value, list | tuple):
            return "[" + ",".join(map(written, value)) + "]"
        if isinstance(value, str | os.PathLike):
            return QuotedString(escaped(os.fspath(value)), Quote.single).with_quotes()
        return "null" if value is None else str(value)

    return f"{key}={written(value)}"


def escaped(value: Any) -> Any:
    """Escapes `${` throughout, so that OmegaConf reads the values back unchanged."""
    if isinstance(value, dict):
        return {name: escaped(child) for name, child in value.items()}
    if isinstance(value, list):
        return list(map(escaped, value))
    return value.replace("${", r"\${") if isinstance(value, str) else value
