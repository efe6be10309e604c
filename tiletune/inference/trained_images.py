"""Which images a run has trained on, so that an evaluation can tell if it is scoring those."""

import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from checkpoint.run_layout import RECORD, TRAINED_IMAGES


def short_digest(content: int) -> str:
    return f"{content % 2**64:016x}"


def record_images(run: Path, contents: Iterable[int]) -> None:
    with (run / TRAINED_IMAGES).open("a") as file:
        file.write("".join(f"{short_digest(content)}\n" for content in contents))


def trained_among(run: Path, contents: Iterable[int]) -> set[int]:
    by_digest = {short_digest(content): content for content in contents}
    with suppress(FileNotFoundError), (run / TRAINED_IMAGES).open(errors="replace") as file:
        return {by_digest[digest] for line in file if (digest := line.strip()) in by_digest}
    return set()


def is_training_data(run: Path, fingerprint: str) -> bool:
    """It also knows rows of text alone, and runs that recorded no images."""
    with suppress(OSError, ValueError, TypeError, KeyError):
        identity = json.loads((run / RECORD).read_bytes())["identity"]
        return bool(identity["the dataset (data.path)"] == fingerprint)
    return False
