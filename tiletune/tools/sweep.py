"""`--multirun`: from keys with several values to one run for each combination."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice, product
from math import prod
from pathlib import Path

import xxhash
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from tiletune.config.load import compose_config
from tiletune.config.overrides import is_text, override_of, text_choices
from tiletune.config.schema import Config
from tiletune.errors import UserError

_MOST_RUNS, _LONGEST_NAME = 1000, 120


@dataclass(frozen=True)
class SweptRun:
    overrides: list[str]
    config: Config


def plan_sweep(
    overrides: Sequence[str], config_name: str, required: Sequence[str]
) -> list[SweptRun]:
    """A run's folder is named by its values, so extending a sweep keeps its existing runs."""
    pairs = [override.partition("=") for override in overrides]
    choices = {key + equals: _choices(key, value) for key, equals, value in pairs}
    if len(choices.get("output_dir=", ())) > 1:
        raise UserError("--multirun takes one output_dir, and makes a folder in it for each run.")
    if (runs := prod(map(len, choices.values()))) > _MOST_RUNS:
        raise UserError(f"--multirun would make {runs:,} runs. Sweep at most {_MOST_RUNS:,}.")
    swept = [key for key, values in choices.items() if len(values) > 1]
    planned = []
    for values in product(*choices.values()):
        chosen = {key: key + value for key, value in zip(choices, values, strict=True)}
        config = compose_config([*chosen.values()], config_name, required=required)
        name = _folder_name([chosen[key].lstrip("+") for key in swept])
        config.output_dir = str(Path(config.output_dir, name))
        chosen["output_dir="] = override_of("output_dir", config.output_dir)
        planned.append(SweptRun([*chosen.values()], config))
    return planned


def _choices(key: str, value: str) -> list[str]:
    if is_text(key.lstrip("+")):
        return list(dict.fromkeys(text_choices(key, value)))
    try:
        parsed = OverridesParser.create().parse_override(f"{key}={value}")
    except HydraException:  # such as text within data.mix. compose_config reports real errors
        return [value]
    if not parsed.is_sweep_override():
        return [value]
    if not parsed.is_discrete_sweep() or parsed.value_type.name == "GLOB_CHOICE_SWEEP":  # type: ignore[union-attr]
        raise UserError(f"--multirun cannot sweep {key}={value}. List the values, such as 1,2,3.")
    values = list(dict.fromkeys(islice(parsed.sweep_string_iterator(), _MOST_RUNS + 1)))
    if not values:
        raise UserError(f"{key}={value} has no value. List the values, such as 1,2,3.")
    return values


def _folder_name(pairs: Sequence[str]) -> str:
    """Such as model.tile_size=256+optimizer.lr=0.0001, which a shell needs no quotes for."""
    name = "+".join(sorted(pairs)) or "run"
    plain = re.sub(r"[^\w.=+-]+", "_", name, flags=re.ASCII)[:_LONGEST_NAME]
    return name if plain == name else f"{plain}-{xxhash.xxh32_hexdigest(ascii(name).encode())}"
