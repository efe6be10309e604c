"""From command-line KEY=VALUE pairs to a checked Config."""

import argparse
import re
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, cast

from checkpoint.run_layout import CONFIG, RECORD
from tiletune.errors import UserError, printable

if TYPE_CHECKING:
    from omegaconf import DictConfig

    from tiletune.config.schema import Config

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


def parse_arguments(parser: argparse.ArgumentParser, words: Sequence[str]) -> argparse.Namespace:
    """An unknown flag is named alone. argparse would blame all that follows it too."""
    args, unknown = parser.parse_known_intermixed_args(words)
    flags = [word.partition("=")[0] for word in unknown if word.startswith("-")]
    if flags and hasattr(args, "overrides"):
        from tiletune.config.files import closest_key

        key = closest_key(flags[0].lstrip("-").replace("-", "_"))
        hint = f"Did you mean {key}=VALUE?" if key else "Config keys are given as KEY=VALUE."
        parser.exit(2, f"error: There is no flag {printable(flags[0])}. {hint}\n")
    if unknown:
        parser.error(f"unrecognized arguments: {' '.join(flags or unknown)}")
    return args


def load_config(
    args: argparse.Namespace,
    *,
    required: Sequence[str] = ("checkpoint.path", "data.path"),
    infers: bool = False,
) -> "Config":
    overrides = for_inference(args.overrides, args.config) if infers else args.overrides
    if args.cfg:
        print(config_yaml(compose_config(overrides, args.config)), end="")
        raise SystemExit(0)
    return compose_config(overrides, args.config, required=required)


def compose_config(
    overrides: Sequence[str],
    name: str = _DEFAULT_CONFIG,
    *,
    required: Sequence[str] = (),
) -> "Config":
    """Keys without a default that are not `required` come back as empty strings."""
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    from tiletune.config.schema import check_values, default_lr

    try:
        composed = _compose(overrides, name)
        if lacks_lr := OmegaConf.is_missing(composed.optimizer, "lr"):
            is_lora = bool(composed.lora.rank or composed.lora.adapter)
            composed.optimizer.lr = default_lr(composed.train.objective, is_lora)
        for key in sorted(OmegaConf.missing_keys(composed)):
            OmegaConf.update(composed, key, "")
        for key in sorted(required):
            if not OmegaConf.select(composed, key):
                raise UserError(f"{key} is required. Add {key}=... to the command.")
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
    config.defaulted = _defaulted(config, overrides, name) | (
        {"optimizer.lr"} if lacks_lr else set()
    )
    return config


def for_inference(overrides: Sequence[str], name: str) -> list[str]:
    """A run's config.yaml names the model that the run began with, and the run's own folder."""
    run = Path(name).parent
    if Path(name).name != CONFIG or not (run / RECORD).is_file():
        return list(overrides)
    from tiletune.config.overrides import override_of

    # With no adapter and no rank, the run's other lora keys would be refused.
    own = ["lora.adapter=null", "lora.rank=1", override_of("checkpoint.path", run), "output_dir=''"]
    return [*own, *overrides]


def _defaulted(config: "Config", overrides: Sequence[str], name: str) -> frozenset[str]:
    from omegaconf import OmegaConf

    from tiletune.config.files import read_file
    from tiletune.config.schema import Config, flattened

    values, defaults = flattened(asdict(config)), flattened(asdict(Config()))
    given = {pair.lstrip("+~").partition("=")[0] for pair in overrides}
    if name not in _shipped():
        stated = cast("dict[str, object]", OmegaConf.to_container(read_file(Path(name))))
        given |= flattened(stated).keys()
    return frozenset(key for key in values.keys() - given if values[key] == defaults[key])


def config_yaml(config: "Config") -> str:
    import yaml

    from tiletune.config.overrides import escaped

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

    from tiletune.config.files import read_file, search_path
    from tiletune.config.schema import Config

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
    from tiletune.config.files import is_group, unknown_key
    from tiletune.config.overrides import kind_of, shield_override

    key, equals, value = override.partition("=")
    if folder and key.lstrip("+~") and is_group(folder, key.lstrip("+~")) and value[:1] != "{":
        return override
    if not equals:
        raise UserError(f"'{override}' is not of the form KEY=VALUE, such as train.steps=100.")
    if kind_of(key.lstrip("+")) is None:
        raise UserError(unknown_key(key.lstrip("+")))
    return f"{key}={shield_override(key.lstrip('+'), value)}"


def _explain(error: BaseException) -> str:
    from tiletune.config.files import reason_of

    if found := re.match(r"Ambiguous value for argument '([^=]*)", str(error)):
        return f"{found[1]} has several values. Give one, or sweep with `train --multirun`."
    if found := re.search(r"To append to your default list use (.*)", str(error)):
        return f"The config's defaults do not list that group. Add it with {found[1]}."
    if options := getattr(error, "options", None):
        return f"Bad config: {reason_of(error)}. Use one of: {', '.join(options)}."
    key = getattr(error, "full_key", None) or getattr(error, "override", None)
    place = f" at {key}" if key else ""
    return f"Bad config{place}: {reason_of(error)}. See `tiletune train --show-config`."
