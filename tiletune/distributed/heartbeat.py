"""This rank's signs of progress, for a watchdog to read from another thread."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass
class _Pulse:
    beats: int = 0
    stage: str = "the start"
    waits: int = 0  # how many of its threads wait for other ranks
    unhurried: int = 0
    # An error that this rank is waiting to share with the others.
    failure: Exception | None = None


PULSE = _Pulse()


def beat() -> None:
    """Call this in every loop whose length grows with the model or the data."""
    PULSE.beats += 1


def begin(stage: str) -> None:
    PULSE.stage = stage
    beat()


@contextmanager
def waiting() -> Iterator[None]:
    """While the block lasts, a stall is another rank's fault."""
    PULSE.waits += 1
    try:
        yield
    finally:
        PULSE.waits -= 1
        beat()


@contextmanager
def unhurried() -> Iterator[None]:
    """For a library's download or indexing, which shows no progress. To be alive is enough."""
    PULSE.unhurried += 1
    try:
        yield
    finally:
        PULSE.unhurried -= 1
