"""A run of format version 1, up to release 002c9a1, goes on by the rules that it began with."""

from collections.abc import Mapping
from typing import Any

from tiletune.config.schema import Config

# Its record does not say which keys were left out. The defaults of these have changed since.
CHANGED_DEFAULTS = (
    *("train.micro_batch_size", "train.activation_checkpointing", "data.workers"),
    *("optimizer.lr", "model.resize", "validation.by", "validation.keep_best"),
)


def keep_rules(config: Config, stored: Mapping[str, Any]) -> None:
    """For what no key says. The code that reads these two flags states each old rule."""
    config.is_version_1 = config.data.allows_open_endings = True
    if "validation.by" in config.defaulted:  # which the first release lacked
        config.validation.by = stored.get("validation.by", "row")
