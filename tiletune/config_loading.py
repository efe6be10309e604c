"""From command-line KEY=VALUE pairs to a checked Config."""

import argparse
import difflib
from collections.abc import Iterator, Sequence
from dataclasses import is_dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast, get_args, get_origin, get_type_hints

from tiletune.errors import UserError

if TYPE_CHECKING:
    from omegaconf import DictConfig

    from tiletune.config import Config

_DEFAULT_CONFIG = "finetune"
_CONFIG_MODULE = "tiletune.configs"


def add_config_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "overrides",
        nargs="*",
        metavar="KEY=VALUE",
        help="config keys, such as checkpoint.path=DIR data.path=FILE model.tile_size=672; "
        "`tiletune train --show-config` lists them all",
    )
    parser.add_argument(
        "--config",
        "--config-name",
        default=_DEFAULT_CONFIG,
        metavar="NAME",
        help=f"start from a YAML file or a shipped config: {', '.join(_shipped())}",
    )


def load_config(
    args: argparse.Namespace, *, required: Sequence[str] = ("checkpoint.path", "data.path")
) -> "Config":
    return compose_config(args.overrides, args.config, required=required)


def compose_config(
    overrides: Sequence[str], name: str = _DEFAULT_CONFIG, *, required: Sequence[str] = ()
) -> "Config":
    """Keys without a default that are not `required` come back as empty strings."""
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    from tiletune.config import check_values

    try:
        composed = _compose(overrides, name)
        for key in sorted(OmegaConf.missing_keys(composed)):
            if key in required:
                raise UserError(f"{key} is required. Add {key}=... to the command.")
            OmegaConf.update(composed, key, "")
        config = cast("Config", OmegaConf.to_object(composed))
    except OmegaConfBaseException as error:
        raise UserError(_explain(error)) from error
    check_values(config)
    return config


def config_yaml(config: "Config") -> str:
    from omegaconf import OmegaConf

    return OmegaConf.to_yaml(OmegaConf.structured(config))


def _shipped() -> list[str]:
    from importlib.resources import files

    names = (entry.name for entry in files(_CONFIG_MODULE).iterdir())
    return sorted(name.removesuffix(".yaml") for name in names if name.endswith(".yaml"))


def _compose(overrides: Sequence[str], name: str) -> "DictConfig":
    from hydra import compose, initialize_config_module
    from hydra.core.config_store import ConfigStore
    from hydra.errors import HydraException
    from omegaconf import OmegaConf

    from tiletune.config import Config

    store = ConfigStore.instance()
    store.store(name="schema", node=Config)
    if name not in _shipped():
        store.store(name="user_file", node=_read_file(Path(name)))
        name = "user_file"
    quoted = [_quoted(override, OmegaConf.structured(Config)) for override in overrides]
    try:
        with initialize_config_module(_CONFIG_MODULE, version_base="1.3"):
            return compose(name, quoted)
    except HydraException as error:
        raise UserError(_explain(error.__cause__ or error)) from error


def _read_file(path: Path) -> "DictConfig":
    from omegaconf import DictConfig, OmegaConf
    from yaml import YAMLError

    try:
        content = OmegaConf.load(path)
    except (OSError, YAMLError, UnicodeError) as error:
        raise UserError(
            f"Cannot read the config {path}: {error}. "
            f"Give a YAML file or one of: {', '.join(_shipped())}."
        ) from error
    if not isinstance(content, DictConfig):
        raise UserError(f"{path} is not a config. It must map keys to values.")
    content.setdefault("defaults", [_DEFAULT_CONFIG, "_self_"])
    return content


def _quoted(override: str, schema: "DictConfig") -> str:
    """Check the key, and shield text from Hydra's grammar, which rejects `é`, `(` and `=`."""
    from omegaconf import OmegaConf

    key, equals, value = override.partition("=")
    if not equals:
        raise UserError(f"'{override}' is not of the form KEY=VALUE, such as train.steps=100.")
    known = list(_keys(OmegaConf.to_container(schema)))
    bare = key.lstrip("+")
    if not any(f"{bare}.".startswith(f"{name}.") for name in known if "." in name or name == bare):
        raise UserError(_unknown_key(bare, known))
    if _is_text(bare) and value != "null" and not value.startswith(("'", '"')):
        return "{}='{}'".format(key, value.replace("'", r"\'"))
    return override


def _is_text(key: str) -> bool:
    from tiletune.config import Config

    kind: Any = Config
    for name in key.split("."):
        if name.isdigit() and get_origin(kind) is list:
            [kind] = get_args(kind)
        else:
            kind = get_type_hints(kind).get(name) if is_dataclass(kind) else None
    return kind in (str, str | None)


def _keys(node: Any, prefix: str = "") -> Iterator[str]:
    for name, child in node.items():
        yield prefix + name
        if isinstance(child, dict):
            yield from _keys(child, f"{prefix}{name}.")


def _unknown_key(key: str, known: list[str]) -> str:
    same_name = [name for name in known if name.split(".")[-1] == key.split(".")[-1]]
    close = difflib.get_close_matches(key, same_name or known, n=1, cutoff=0 if same_name else 0.6)
    hint = f"Did you mean {close[0]}? " if close else ""
    return f"There is no config key {key}. {hint}`tiletune train --show-config` lists them all."


def _explain(error: BaseException) -> str:
    key = getattr(error, "full_key", None) or getattr(error, "override", None)
    reason = str(error).splitlines()[0].rstrip(".")
    return f"Bad config{f' at {key}' if key else ''}: {reason}. See `tiletune train --show-config`."
