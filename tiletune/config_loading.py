"""From command-line KEY=VALUE pairs to a checked Config."""

import argparse
import re
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, cast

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
    parser.add_argument("--cfg", choices=("job",), help="print every key with its value, and exit")


def load_config(
    args: argparse.Namespace,
    *,
    required: Sequence[str] = ("checkpoint.path", "data.path"),
) -> "Config":
    if args.cfg:
        print(config_yaml(compose_config(args.overrides, args.config)), end="")
        raise SystemExit(0)
    return compose_config(args.overrides, args.config, required=required)


def compose_config(
    overrides: Sequence[str],
    name: str = _DEFAULT_CONFIG,
    *,
    required: Sequence[str] = (),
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
    try:
        check_values(config)
    except UserError as error:
        key = str(error).partition(" ")[0]
        if name in _shipped() or any(pair.lstrip("+").startswith(f"{key}=") for pair in overrides):
            raise
        raise UserError(f"With the config {name}: {error}") from None
    config.defaulted = _defaulted(config, overrides, name)
    return config


def _defaulted(config: "Config", overrides: Sequence[str], name: str) -> frozenset[str]:
    from omegaconf import OmegaConf

    from tiletune.config import Config, flattened
    from tiletune.config_file import read_file

    values, defaults = flattened(asdict(config)), flattened(asdict(Config()))
    given = {pair.lstrip("+~").partition("=")[0] for pair in overrides}
    if name not in _shipped():
        stated = cast("dict[str, object]", OmegaConf.to_container(read_file(Path(name))))
        given |= flattened(stated).keys()
    return frozenset(key for key in values.keys() - given if values[key] == defaults[key])


def config_yaml(config: "Config") -> str:
    import yaml

    from tiletune.config_text import escaped

    return str(yaml.safe_dump(escaped(asdict(config)), sort_keys=False, allow_unicode=True))


def _shipped() -> list[str]:
    from importlib.resources import files

    names = (entry.name for entry in files(_CONFIG_MODULE).iterdir())
    return sorted(name.removesuffix(".yaml") for name in names if name.endswith(".yaml"))


def _compose(overrides: Sequence[str], name: str) -> "DictConfig":
    from hydra import compose, initialize_config_module
    from hydra.core.config_store import ConfigStore
    from hydra.core.global_hydra import GlobalHydra
    from hydra.errors import HydraException

    from tiletune.config import Config
    from tiletune.config_file import read_file
    from tiletune.config_groups import search_path

    store, folder = ConfigStore.instance(), None
    store.store(name="schema", node=Config)
    if name not in _shipped():
        content, folder = read_file(Path(name), _shipped()), Path(name).absolute().parent
        content.defaults = _with_base(name, content.get("defaults", []))
        content.hydra = {"searchpath": [search_path(folder)]}
        store.store(name="user_file", node=content)
        name = "user_file"
    quoted = [_shielded(override, folder) for override in overrides]
    theirs = GlobalHydra.instance().hydra  # a caller of the Python API may use Hydra too
    GlobalHydra.instance().clear()
    try:
        with initialize_config_module(_CONFIG_MODULE, version_base="1.3"):
            return compose(name, quoted)
    except (HydraException, ValueError) as error:
        raise UserError(_explain(error.__cause__ or error)) from error
    finally:
        GlobalHydra.instance().hydra = theirs


def _with_base(name: str, defaults: object) -> list[object]:
    """Every file builds on the keys' defaults, and its own keys come last unless it says when."""
    from omegaconf import ListConfig

    if not isinstance(defaults, list | ListConfig):
        raise UserError(f"{name}: defaults takes a list, such as [smolvlm_lora, _self_].")
    base = [_DEFAULT_CONFIG] * (_DEFAULT_CONFIG not in defaults)
    return [*base, *defaults, *["_self_"] * ("_self_" not in defaults)]


def _shielded(override: str, folder: Path | None) -> str:
    from tiletune.config_file import unknown_key
    from tiletune.config_groups import is_group
    from tiletune.config_text import kind_of, shield_override

    key, equals, value = override.partition("=")
    if folder and key.lstrip("+~") and is_group(folder, key.lstrip("+~")) and value[:1] != "{":
        return override
    if not equals:
        raise UserError(f"'{override}' is not of the form KEY=VALUE, such as train.steps=100.")
    if kind_of(key.lstrip("+")) is None:
        raise UserError(unknown_key(key.lstrip("+")))
    return f"{key}={shield_override(key.lstrip('+'), value)}"


def _explain(error: BaseException) -> str:
    from tiletune.config_file import reason_of

    if found := re.match(r"Ambiguous value for argument '([^=]*)", str(error)):
        return f"{found[1]} has several values. Give one, or sweep with `train --multirun`."
    if found := re.search(r"To append to your default list use (.*)", str(error)):
        return f"The config's defaults do not list that group. Add it with {found[1]}."
    if options := getattr(error, "options", None):
        return f"Bad config: {reason_of(error)}. Use one of: {', '.join(options)}."
    key = getattr(error, "full_key", None) or getattr(error, "override", None)
    place = f" at {key}" if key else ""
    return f"Bad config{place}: {reason_of(error)}. See `tiletune train --show-config`."
