"""Keeps a key's text as it was typed, past YAML's, Hydra's and OmegaConf's grammars."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import is_dataclass
from functools import cache
from typing import Any, get_args, get_origin, get_type_hints

import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from omegaconf import OmegaConf

from tiletune.config.schema import Config

# `${...}` is text in these, and interpolation in any other key.
_PROMPTS = ("prompt", "system", "caption_prompt")
_QUOTED = r"""'(?:[^'\\]|\\[\s\S])*'|"(?:[^"\\]|\\[\s\S])*\""""
# A key and its value within braces, as in data.mix=[{path: a.jsonl, weight: 2}].
_PAIR = re.compile(rf"(?<=[{{,])\s*(\w+)\s*:\s*({_QUOTED}|(?![\s{{])(?:\$\{{[^}}]*\}}|[^,}}])+)")
_YAML_TEXT, _YAML_NULL = "tag:yaml.org,2002:str", "tag:yaml.org,2002:null"


def _decoded(code: str) -> str:
    return bytes.fromhex(code.removeprefix("x")).decode(errors="surrogatepass")


OmegaConf.register_new_resolver("tiletune.text", _decoded, replace=True)


def shield_override(key: str, value: str) -> str:
    """The value of KEY=VALUE, for Hydra."""
    if is_text(key):
        return _shield_typed(key, value)

    def shield_pair(pair: re.Match[str]) -> str:
        name, text = pair[1], pair[2].strip()
        return f"{name}:{_shield_typed(name, text) if name in _text_names() else text}"

    return _PAIR.sub(shield_pair, value) if value.startswith(("{", "[")) else value


def text_choices(key: str, value: str) -> list[str]:
    """The values of a text key in a sweep. A prompt's commas are its own, but between quotes."""
    if re.fullmatch(rf"(?:{_QUOTED})(?:,(?:{_QUOTED}))*", value):
        return re.findall(_QUOTED, value)
    if key.rpartition(".")[2] in _PROMPTS:
        return [value]
    return re.findall(r"(?:\$\{[^}]*\}|[^,])+", value) or [value]


def override_of(key: str, value: Any) -> str:
    """KEY=VALUE for a Python value, which reads back as it is."""

    def written(value: Any) -> str:
        if isinstance(value, Mapping):
            return "{" + ",".join(f"{name}:{written(v)}" for name, v in value.items()) + "}"
        if isinstance(value, list | tuple):
            return "[" + ",".join(map(written, value)) + "]"
        if isinstance(value, str | os.PathLike):
            return QuotedString(escaped(os.fspath(value)), Quote.single).with_quotes()
        return "null" if value is None else str(value)

    return f"{key}={written(value)}"


def shield_yaml(key: str, node: yaml.Node) -> None:
    """In place. YAML would read 2014_01 as a number, and `no` as false."""
    if isinstance(node, yaml.ScalarNode):
        if is_text(key) and node.tag != _YAML_NULL and node.value != "???":
            node.tag, node.value = _YAML_TEXT, _shielded(key, node.value)
    else:
        for name, child in children(node):
            shield_yaml(f"{key}.{name}".lstrip("."), child)


def escaped(value: Any) -> Any:
    """Plain settings as a file must hold them, to be read back the same."""
    if isinstance(value, dict):
        return {name: escaped(child) for name, child in value.items()}
    if isinstance(value, list):
        return list(map(escaped, value))
    return value.replace("${", r"\${") if isinstance(value, str) else value


def children(node: yaml.Node) -> list[tuple[str, yaml.Node]]:
    if isinstance(node, yaml.MappingNode):
        return [(str(name.value), child) for name, child in node.value]
    return [(str(index), child) for index, child in enumerate(node.value)]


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


@cache
def _text_names() -> set[str]:
    return {key.rpartition(".")[2] for key in known_keys() if is_text(key)}


def _shield_typed(key: str, value: str) -> str:
    if value == "null":
        return value
    if re.fullmatch(_QUOTED, value):
        value = OverridesParser.create().parse_override(f"key={value}").value()  # type: ignore[assignment]
    return "'{}'".format(_shielded(key, value).replace("'", r"\'"))


def _shielded(key: str, text: str) -> str:
    if key.rpartition(".")[2] not in _PROMPTS and re.search(r"(?<!\\)\$\{", text):
        return text
    plain = text.replace(r"\${", "${").encode(errors="surrogatepass")
    return f"${{tiletune.text:x{plain.hex()}}}"
