"""Looks a dotted key up in the schema, and suggests one for a key that is not there."""

import difflib
from collections.abc import Iterator
from dataclasses import is_dataclass
from functools import cache
from typing import Any, get_args, get_origin, get_type_hints

from tiletune.config.schema import Config

# As transformers, TRL and PEFT call them.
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
