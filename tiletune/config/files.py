"""Composes a user's YAML file, its config groups and the shipped configs, with Hydra."""

import re
from collections.abc import Sequence
from dataclasses import is_dataclass, make_dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml
from hydra import compose, initialize_config_module
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.sources_registry import SourcesRegistry
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException
from hydra.plugins.config_source import ConfigResult
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from tiletune.config.overrides import check_shape, kind_of, scalar, unknown_key
from tiletune.config.schema import Config
from tiletune.errors import UserError

DEFAULT_CONFIG, _CONFIG_MODULE, _SCHEME = "finetune", "tiletune.configs", "tiletune"
_PACKAGE = re.compile(rb"\A(?:\s*#.*\n)*?\s*#\s*@package\s+([\w.]+)")


def shipped_configs() -> list[str]:
    names = (entry.name for entry in files(_CONFIG_MODULE).iterdir())
    return sorted(name.removesuffix(".yaml") for name in names if name.endswith(".yaml"))


def compose_files(name: str, group_choices: Sequence[str]) -> DictConfig:
    """`name` is a shipped config or a file."""
    store = ConfigStore.instance()
    store.store(name="schema", node=Config)
    if name not in shipped_configs():
        content, _UserFolder.folder = read_file(Path(name)), Path(name).absolute().parent
        if not isinstance(defaults := content.get("defaults", []), list):
            raise UserError(f"{name}: defaults takes a list, such as [smolvlm_lora, _self_].")
        # A file extends the default config. Its own keys apply last, unless it places _self_.
        first, last = ([] if entry in defaults else [entry] for entry in (DEFAULT_CONFIG, "_self_"))
        content |= {"defaults": first + defaults + last, "hydra": {"searchpath": [f"{_SCHEME}://"]}}
        SourcesRegistry.instance().register(_UserFolder)
        store.store(name=(name := "user_file"), node=content)
    theirs = GlobalHydra.instance().hydra  # a caller of the Python API may use Hydra too
    GlobalHydra.instance().clear()
    try:
        with initialize_config_module(_CONFIG_MODULE, version_base="1.3"):
            return compose(name, list(group_choices))
    except (HydraException, ValueError) as error:
        options = ", ".join(getattr(error, "options", None) or ())
        reason = (
            f"{reason_of(error)}. Use one of: {options}" if options else error.__cause__ or error
        )
        raise UserError(f"Bad config: {' '.join(str(reason).split())}.") from error
    finally:
        GlobalHydra.instance().hydra = theirs


def read_file(path: Path, section: str = "") -> dict[str, Any]:
    """For a file of a config group, `section` is the prefix of its keys."""
    try:
        with path.open("rb") as file:
            root = yaml.compose(file, yaml.SafeLoader) or yaml.compose("{}")
        if not isinstance(root, yaml.MappingNode):
            raise UserError(f"{path} is not a config. It must map keys to values.")
        return _children(path, section, root)
    except (OSError, yaml.YAMLError, RecursionError) as error:
        raise UserError(
            f"Cannot read the config {path}: {error}. Give a YAML file or one of: "
            f"{', '.join(shipped_configs())}."
        ) from error


def _children(path: Path, prefix: str, node: Any) -> dict[str, Any]:
    names = [str(name.value) for name, _ in node.value]
    if repeated := next((name for name in names if names.count(name) > 1), None):
        raise UserError(f"{path}, line {node.start_mark.line + 1}: duplicate key {repeated}.")
    yaml.SafeLoader("").flatten_mapping(node)  # resolves <<
    return {n.value: _value(path, f"{prefix}.{n.value}".lstrip("."), v) for n, v in node.value}


def _value(path: Path, key: str, node: Any) -> Any:
    """Scalars stay text, since YAML would read 2014_01 as a number, and `no` as false."""
    if key == "hydra" or key.rpartition(".")[2] == "defaults":
        return yaml.safe_load(yaml.serialize(node))
    is_mapping, is_list = isinstance(node, yaml.MappingNode), isinstance(node, yaml.SequenceNode)
    try:
        if (kind := kind_of(key)) is None:
            raise UserError(unknown_key(key))
        if not (is_mapping or is_list):
            is_null, is_missing = node.tag.endswith(":null"), node.value == "???"
            value = None if is_null else node.value if is_missing else scalar(key, node.value)
            # Check the type here, since Hydra's error would name neither the file nor the key.
            OmegaConf.structured(make_dataclass("Holder", [("value", kind)])).value = value
            return value
        check_shape(key, dict if is_mapping else list)
    except (UserError, OmegaConfBaseException) as error:
        is_ours = isinstance(error, UserError)
        reason = error if is_ours else f"Bad value for {key}: {reason_of(error)}."
        raise UserError(f"{path}, line {node.start_mark.line + 1}: {reason}") from error
    if is_mapping:
        return _children(path, key, node)
    return [_value(path, f"{key}.{index}", item) for index, item in enumerate(node.value)]


def reason_of(error: BaseException) -> str:
    return str(error).splitlines()[0].rstrip(".")


def is_group(folder: Path, name: str) -> bool:
    """Whether `name` is a Hydra config group. A folder named like a plain key is not."""
    kind = kind_of(name)
    return (kind is None or is_dataclass(kind)) and (folder / name).is_dir()


class _UserFolder(FileConfigSource):
    folder: Path  # not in hydra.searchpath, where Hydra's grammar would misread some paths

    def __init__(self, provider: str, path: str) -> None:
        super().__init__(provider, f"{_SCHEME}://{self.folder}")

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
            config=OmegaConf.create(read_file(path, section)),
            path=self.full_path(),
            provider=self.provider,
            header={"package": package if stated else None},
        )
