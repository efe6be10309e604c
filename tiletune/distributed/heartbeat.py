"""This rank's signs of progress, for a watchdog to read from another thread."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass
class _Heartbeat:
    beats: int = 0
    stage: str = "the start"
    waits: int = 0  # how many of its threads wait for other ranks
    without_timeout: int = 0
    # An error that this rank is waiting to share with the others.
    failure: Exception | None = None


HEARTBEAT = _Heartbeat()


def heartbeat() -> None:
    """Call this in every loop whose length grows with the model or the data."""
    HEARTBEAT.beats += 1


def set_stage(stage: str) -> None:
    HEARTBEAT.stage = stage
    heartbeat()


@contextmanager
def waiting() -> Iterator[None]:
    """While the block lasts, a stall is another rank's fault."""
    HEARTBEAT.waits += 1
    try:
        yield
    finally:
        HEARTBEAT.waits -= 1
        heartbeat()


@contextmanager
def without_timeout() -> Iterator[None]:
    """For a library's download or indexing, which shows no progress. To be alive is enough."""
    HEARTBEAT.without_timeout += 1
    try:
        yield
    finally:
        HEARTBEAT.without_timeout -= 1
