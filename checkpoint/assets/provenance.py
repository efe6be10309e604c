"""Which model of the hub a checkpoint is or comes from, and under which licence."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import yaml

CARD = "README.md"
LICENCE_FILES = ("LICENSE*", "LICENCE*", "NOTICE*", "USE_POLICY*")
_LICENCE_FIELDS = ("license", "license_name", "license_link")
_CACHED = re.compile(r"/models--(?P<owner>[^/]+?)--(?P<name>[^/]+)/snapshots/(?P<commit>\w+)$")
_FRONT_MATTER = re.compile(r"---\s*\n(.*?)\n---", re.DOTALL)


@dataclass(frozen=True)
class Provenance:
    hub_id: str | None  # of the nearest ancestor that has one
    licence: Mapping[str, str]  # as a model card's fields
    licence_files: Mapping[str, bytes]

    @classmethod
    def of(cls, folder: Path) -> Self:
        card = _card_fields(folder / CARD)
        hub_id = (hub_location(folder) or "").partition("@")[0]
        # Another's card names the parents of a model that has an id of its own, unknown here.
        if not hub_id and "tiletune" in (card.get("tags") or ()):
            hub_id = str(card.get("base_model") or "")
        paths = [path for pattern in LICENCE_FILES for path in folder.glob(pattern)]
        return cls(
            hub_id or None,
            {name: card[name] for name in _LICENCE_FIELDS if card.get(name)},
            {path.name: path.read_bytes() for path in paths if path.is_file()},
        )


def hub_location(folder: Path) -> str | None:
    """OWNER/NAME@COMMIT, for a snapshot in the hub's cache."""
    found = _CACHED.search(str(folder.resolve()))
    return "{owner}/{name}@{commit}".format_map(found.groupdict()) if found else None


def _card_fields(path: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError, TypeError, yaml.YAMLError):  # a card is free text
        if found := _FRONT_MATTER.match(path.read_text(encoding="utf-8-sig")):
            return dict(yaml.safe_load(found[1]))
    return {}
