"""From a config's name and KEY=VALUE pairs to a checked Config."""

from collections.abc import Sequence
from dataclasses import asdict
from operator import attrgetter
from pathlib import Path
from typing import Any, cast

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from checkpoint.run_layout import CONFIG, RECORD
from tiletune.config.checks import check_config
from tiletune.config.files import (
    DEFAULT_CONFIG,
    compose_files,
    is_group,
    read_file,
    reason_of,
    shipped_configs,
)
from tiletune.config.overrides import escaped, override_of, parse_value
from tiletune.config.schema import Config, default_lr, flattened
from tiletune.errors import UserError

_CHECKPOINTING_FLAGS = {
    **dict.fromkeys(("true", "yes", "on"), "full"),
    **dict.fromkeys(("false", "no", "off"), "none"),
}


def compose_config(
    overrides: Sequence[str], name: str = DEFAULT_CONFIG, *, required: Sequence[str] = ()
) -> Config:
    """Keys without a default that are not `required` come back as empty strings."""
    is_file, groups, pairs = name not in shipped_configs(), [], []
    for override in overrides:
        key, equals, text = override.partition("=")
        if is_file and text[:1] != "{" and is_group(Path(name).parent, key.lstrip("+~") or "?"):
            groups.append(override)
        elif not equals:
            raise UserError(f"'{override}' is not of the form KEY=VALUE, such as train.steps=100.")
        else:
            pairs.append((key.lstrip("+"), parse_value(key.lstrip("+"), text)))
    config, defaulted_lr = _resolve(compose_files(name, groups), pairs)
    for key in sorted(required):
        if not attrgetter(key)(config):
            raise UserError(f"{key} is required. Add {key}=... to the command.")
    given = {key for key, _ in pairs}
    try:
        check_config(config)
    except UserError as error:
        if is_file and str(error).partition(" ")[0] not in given:
            raise UserError(f"With the config {name}: {error}") from None
        raise
    given |= flattened(read_file(Path(name))).keys() if is_file else set()
    values, defaults = flattened(asdict(config)), flattened(asdict(Config())) | defaulted_lr
    config.defaulted = frozenset(
        key for key in values.keys() - given if values[key] == defaults[key]
    )
    return config


def _resolve(node: DictConfig, pairs: list[tuple[str, Any]]) -> tuple[Config, dict[str, float]]:
    """Applies `pairs`. Also returns {"optimizer.lr": value} if that key was left to its default."""
    try:
        for key, value in pairs:
            OmegaConf.update(node, key, value)
        defaulted = {}
        if OmegaConf.is_missing(node.optimizer, "lr"):
            lr = default_lr(node.train.objective, bool(node.lora.rank or node.lora.adapter))
            node.optimizer.lr = defaulted["optimizer.lr"] = lr
        for key in OmegaConf.missing_keys(node):
            OmegaConf.update(node, key, "")
        config = cast(Config, OmegaConf.to_object(node))
    except OmegaConfBaseException as error:
        place = f" at {error.full_key}" if error.full_key else ""
        raise UserError(
            f"Bad config{place}: {reason_of(error)}. See `tiletune train --show-config`."
        ) from error
    train, data, mode = config.train, config.data, config.train.activation_checkpointing
    train.activation_checkpointing = _CHECKPOINTING_FLAGS.get(mode.lower(), mode)
    train.micro_batch_size, data.workers = (
        int(count) if str(count).isdecimal() else count
        for count in (train.micro_batch_size, data.workers)
    )
    return config, defaulted


def for_inference(overrides: Sequence[str], name: str) -> list[str]:
    """If `name` is a run's config.yaml, loads the run's result instead of its starting model."""
    run = Path(name).parent
    if Path(name).name != CONFIG or not (run / RECORD).is_file():
        return list(overrides)
    # With no adapter and no rank, the run's other lora keys would be refused.
    own = ["lora.adapter=null", "lora.rank=1", override_of("checkpoint.path", run), "output_dir=''"]
    return [*own, *overrides]


def config_yaml(config: Config) -> str:
    return str(yaml.safe_dump(escaped(asdict(config)), sort_keys=False, allow_unicode=True))
