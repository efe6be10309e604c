"""This rank's heartbeat: its signs of progress, which the watchdog reads from another thread.

File I/O counts as progress, so code that reads or writes a checkpoint need not call `heartbeat`.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path


@dataclass
class _Heartbeat:
    beats: int = 0
    stage: str = "the start"
    waits: int = 0  # how many of the rank's threads are waiting for other ranks
    without_timeout: int = 0
    failure: Exception | None = None  # an error that this rank is waiting to send to the others


HEARTBEAT = _Heartbeat()


def heartbeat() -> None:
    """Reports progress from a long loop that does no file I/O."""
    HEARTBEAT.beats += 1


def set_stage(stage: str) -> None:
    """Name what the rank is doing, for the report of a stall."""
    HEARTBEAT.stage = stage
    heartbeat()


def signs_of_progress(main: threading.Thread) -> list[object]:
    """A value that changes with each heartbeat, and each read or write by `main` or a save."""
    signs: list[object] = [HEARTBEAT.beats]
    for thread in threading.enumerate():
        if thread is main or thread.name == "save":
            with suppress(OSError):  # the thread has ended
                signs.append(Path(f"/proc/self/task/{thread.native_id}/io").read_bytes())
    return signs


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
    """For a library's download or indexing, which shows no progress but has its own timeouts."""
    HEARTBEAT.without_timeout += 1
    try:
        yield
    finally:
        HEARTBEAT.without_timeout -= 1
