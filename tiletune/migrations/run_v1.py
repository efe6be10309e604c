"""Reads run.json, and migrates format version 1 (up to release 002c9a1) as it does.

A migrated run keeps the rules that it began with, so the same command resumes it unchanged.
"""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from checkpoint.run_layout import CONFIG, RECORD
from tiletune.config.schema import Config, flattened
from tiletune.migrations.files_v1 import keep_files

FORMAT_VERSION = 2
# Version 1 does not record which keys were left out. These count as left out, so that a resume
# keeps their stored values although their defaults have changed.
_CHANGED_DEFAULTS = (
    *("train.micro_batch_size", "train.activation_checkpointing", "data.workers"),
    *("optimizer.lr", "model.resize", "validation.by", "validation.keep_best"),
)
_IDENTITY_KEYS = {
    "the model (checkpoint.path)": "weights",
    "the model's chat template": "chat_template",
    "the model's special-token rows": "special_token_rows",
    "the dataset (data.path)": "dataset",
    "the dataset's sample count": "sample_count",
    "the validation data": "validation_data",
}


def read_record(run: Path) -> dict[str, Any] | None:
    """None if the folder has no run.json of tiletune's."""
    with suppress(OSError, ValueError, TypeError, KeyError):
        return migrated_record(dict(json.loads((run / RECORD).read_bytes())), run)
    return None


def migrated_record(record: dict[str, Any], run: Path) -> dict[str, Any]:
    if record["format_version"] != 1:
        return record
    settings = record.get("settings", {})
    if not settings:  # the first release kept them in config.yaml alone
        with suppress(OSError, yaml.YAMLError, AttributeError):
            settings = flattened(yaml.safe_load((run / CONFIG).read_bytes()))
    if isinstance(checkpoints := settings.get("train.activation_checkpointing"), bool):
        settings["train.activation_checkpointing"] = "full" if checkpoints else "none"
    return {"changes": [], "defaulted": _CHANGED_DEFAULTS, **record} | {
        "format_version": FORMAT_VERSION,
        "rules_version": 1,
        "identity": migrated_identity(record["identity"]),
        "settings": settings,
    }


def migrated_identity(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Version 1 has sentences for keys, and values such as "meta with model.quantize=nf4"."""
    if "weights" in stored:
        return dict(stored)
    added = ("data.image_fit", "model.quantize", "model.scale_factor", "validation.by")
    identity: dict[str, Any] = dict.fromkeys(added) | {"data.group_by_image": False}
    for key, value in stored.items():
        if isinstance(value, str) and " with " in value:
            value, other, setting = re.split(" with |=", value)
            value = value if key == "model.numerics" else json.loads(value.lower())
            identity[other] = True if setting == "true" else setting
        identity[_IDENTITY_KEYS.get(key, key.removeprefix("the model's "))] = value
    return identity


def keep_rules(config: Config, stored: Mapping[str, Any]) -> None:
    """Restores version 1's rules for truncating answers and for choosing validation rows."""
    config.is_version_1 = config.data.allows_open_endings = True
    keep_files(config.data)
    if "validation.by" in config.defaulted:  # the first release had no such key, and split by row
        config.validation.by = stored.get("validation.by", "row")
