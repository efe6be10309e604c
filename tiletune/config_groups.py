"""Hydra's config groups beside the user's file, read with the same care as that file."""

import os
import re
from dataclasses import is_dataclass
from pathlib import Path

from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.sources_registry import SourcesRegistry
from hydra.plugins.config_source import ConfigResult

from tiletune.config_file import read_file
from tiletune.config_text import kind_of

_SCHEME = "tiletune"
_PACKAGE = re.compile(rb"\A(?:\s*#.*\n)*?\s*#\s*@package\s+([\w.]+)")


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
