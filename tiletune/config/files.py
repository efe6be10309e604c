"""A user's YAML file and the config groups beside it, with each error named by line and key."""

import difflib
import os
import re
from collections.abc import Sequence
from dataclasses import is_dataclass, make_dataclass
from pathlib import Path
from typing import Any, cast, get_origin

import yaml
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.sources_registry import SourcesRegistry
from hydra.plugins.config_source import ConfigResult
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from tiletune.config.overrides import children, kind_of, known_keys, shield_yaml
from tiletune.errors import UserError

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
_SCHEME = "tiletune"
_PACKAGE = re.compile(rb"\A(?:\s*#.*\n)*?\s*#\s*@package\s+([\w.]+)")


def read_file(path: Path, shipped: Sequence[str] = (), section: str = "") -> DictConfig:
    """`section` is where its keys belong, for a file of a config group."""
    try:
        with path.open("rb") as file:
            root = yaml.compose(file, yaml.SafeLoader) or yaml.compose("{}")
        if not isinstance(root, yaml.MappingNode):
            raise UserError(f"{path} is not a config. It must map keys to values.")
        shield_yaml(section, root)
        _check_keys(path, section and f"{section}.", root)
        content = cast(DictConfig, OmegaConf.create(yaml.serialize(root)))
    except (OSError, yaml.YAMLError, RecursionError) as error:
        others = f" or one of: {', '.join(shipped)}" * bool(shipped)
        raise UserError(
            f"Cannot read the config {path}: {error}. Give a YAML file{others}."
        ) from error
    return content


def _check_keys(path: Path, prefix: str, section: Any) -> None:
    """One at a time, because Hydra's error for a whole file names neither it nor the key."""

    for name, node in children(section):
        key, place = prefix + name, f"{path}, line {node.start_mark.line + 1}"
        kind = kind_of(key)
        if key == "hydra" or name in ("defaults", "<<"):
            continue
        if kind is None:
            raise UserError(f"{place}: {unknown_key(key)}")
        nests = is_dataclass(kind) or get_origin(kind) is list
        if nests and isinstance(
            node, yaml.MappingNode if is_dataclass(kind) else yaml.SequenceNode
        ):
            _check_keys(path, f"{key}.", node)
        elif nests and "${" not in str(node.value):
            wanted = "keys of its own" if is_dataclass(kind) else "a list, such as [a, b]"
            raise UserError(f"{place}: {key} takes {wanted}.")
        else:
            try:
                holder = OmegaConf.structured(make_dataclass("Holder", [("value", kind)]))
                holder.merge_with(OmegaConf.create(yaml.serialize(_keyed("value", node))))
            except OmegaConfBaseException as error:
                raise UserError(f"{place}: Bad value for {key}: {reason_of(error)}.") from error


def _keyed(name: str, node: Any) -> Any:
    mapping = yaml.compose(f"{name}: null")
    mapping.value = [(mapping.value[0][0], node)]
    return mapping


def closest_key(key: str) -> str | None:
    known, name = list(known_keys()), key.split(".")[-1]
    same_name = [other for other in known if other.split(".")[-1] == name]
    close = difflib.get_close_matches(key, same_name or known, n=1, cutoff=0 if same_name else 0.6)
    return _OTHER_TRAINERS_KEYS.get(name) or next(iter(close), None)


def unknown_key(key: str) -> str:
    hint = f"Did you mean {close}? " if (close := closest_key(key)) else ""
    return f"There is no config key {key}. {hint}`tiletune train --show-config` lists them all."


def reason_of(error: BaseException) -> str:
    return str(error).splitlines()[0].rstrip(".")


def search_path(folder: Path) -> str:
    """For hydra.searchpath. In hex, since no grammar of Hydra's should read a user's path."""
    SourcesRegistry.instance().register(_UserFolder)
    return f"{_SCHEME}://{os.fsencode(folder).hex()}"


def is_group(folder: Path, name: str) -> bool:
    """A folder that happens to be called output_dir is none."""
    kind = kind_of(name)
    return (kind is None or is_dataclass(kind)) and (folder / name).is_dir()


class _UserFolder(FileConfigSource):
    def __init__(self, provider: str, path: str) -> None:
        folder = os.fsdecode(bytes.fromhex(path.removeprefix(f"{_SCHEME}://")))
        super().__init__(provider, f"{_SCHEME}://{folder}")

    @staticmethod
    def scheme() -> str:
        return _SCHEME

    def is_group(self, config_path: str) -> bool:
        return is_group(Path(self.path), config_path)

    def load_config(self, config_path: str) -> ConfigResult:
        name = Path(config_path.removesuffix(".yaml") + ".yaml")
        path = Path(self.path, name)
        stated = _PACKAGE.match(path.read_bytes())
        package = stated[1].decode() if stated else ".".join(name.parent.parts)
        section = package.removeprefix("_global_").lstrip(".")
        return ConfigResult(
            config=read_file(path, section=section),
            path=self.full_path(),
            provider=self.provider,
            header={"package": package if stated else None},
        )
