"""Which images a run has trained on, so that an evaluation can tell if it is scoring those."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from checkpoint.run_layout import TRAINED_IMAGES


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
