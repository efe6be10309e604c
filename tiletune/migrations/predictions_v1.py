"""Predictions that release 002c9a1 began are resumed with its defaults."""

from contextlib import suppress
from pathlib import Path

from tiletune.config.schema import Config
from tiletune.migrations.files_v1 import keep_files


def is_version_1(journal: Path) -> bool:
    """Whether release 002c9a1 began the predictions beside this journal."""
    with suppress(OSError), journal.open("rb") as file:
        return (
            journal.with_name("predictions.jsonl").exists()
            and b"format_version" not in file.readline()
        )
    return False


def keep_defaults(config: Config) -> None:
    """Release 002c9a1 took no data settings from the training run, and resized bilinearly."""
    config.defaulted = frozenset(key for key in config.defaulted if not key.startswith("data."))
    config.model.resize = config.model.resize or "bilinear"
    keep_files(config.data)
