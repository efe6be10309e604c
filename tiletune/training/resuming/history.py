"""The settings that a run's steps were taken with, and each change of them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

Settings = dict[str, Any]


class Change(NamedTuple):
    after_step: int
    key: str
    was: Any
    now: Any

    def __str__(self) -> str:
        return f"{self.key} from {self.was} to {self.now}"


def flattened(config: Mapping[str, Any]) -> Settings:
    def pairs(node: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
        for name, value in node.items():
            if isinstance(value, dict):
                yield from pairs(value, f"{prefix}{name}.")
            else:
                yield prefix + name, value

    return {key: value for key, value in pairs(config, "") if key != "output_dir"}


@dataclass
class History:
    settings: Settings = field(default_factory=dict)  # the latest
    changes: list[Change] = field(default_factory=list)

    @classmethod
    def from_json(cls, stated: Mapping[str, Any]) -> Self:
        return cls(stated["settings"], [Change(**change) for change in stated["changes"]])

    def to_json(self) -> dict[str, Any]:
        return {"settings": self.settings, "changes": [change._asdict() for change in self.changes]}

    def differences(self, settings: Settings, step: int) -> list[Change]:
        """A key that an earlier release lacked is no difference."""
        known = ((key, was) for key, was in self.settings.items() if key in settings)
        return [Change(step, key, was, settings[key]) for key, was in known if was != settings[key]]

    def go_on(self, settings: Settings, step: int) -> list[Change]:
        """From the checkpoint of `step`. Settings whose steps were never saved are forgotten."""
        while self.changes and self.changes[-1].after_step >= step:
            undone = self.changes.pop()
            self.settings[undone.key] = undone.was
        changes = self.differences(settings, step) if step else []
        self.settings, self.changes = settings, self.changes + changes
        return changes
