"""Ends a rank that is stuck, and says where."""

import faulthandler
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Event, Thread

from tiletune.errors import UserError

_LOST_PEER = ("Connection closed by peer", "Connection reset by peer", "Broken pipe")


class Watchdog:
    """NCCL's own timeout aborts from C++ with no word of the step, and applies to a load too."""

    def __init__(self, timeout: float, rank: int) -> None:
        self._timeout, self._rank = timeout, rank
        self._stage = ""
        self._deadline: float | None = None
        self._closed = Event()
        Thread(target=self._watch, name="watchdog", daemon=True).start()

    @contextmanager
    def stage(self, step: int, name: str) -> Iterator[None]:
        """The block may take the timeout between calls to `extend`. No limit holds outside it."""
        self._stage = f"step {step}, {name}"
        self.extend()
        try:
            yield
        except RuntimeError as error:
            if any(sign in str(error) for sign in _LOST_PEER):
                raise UserError(
                    f"Lost contact with another rank in {self._stage}. "
                    "Run the same command to resume from the last checkpoint."
                ) from error
            error.add_note(f"Rank {self._rank} was in {self._stage}.")
            raise
        finally:
            self._deadline = None

    def extend(self) -> None:
        self._deadline = time.monotonic() + self._timeout

    def close(self) -> None:
        self._closed.set()

    def _watch(self) -> None:
        while not self._closed.wait(min(self._timeout / 4, 5)):
            deadline = self._deadline
            if deadline is not None and time.monotonic() > deadline:
                faulthandler.dump_traceback(sys.__stderr__ or 2)
                message = (
                    f"error: Rank {self._rank} made no progress for {self._timeout:g} s in "
                    f"{self._stage}. If it is only slow, raise mesh.timeout. Otherwise a rank or "
                    "a link has failed: run the same command to resume from the last checkpoint.\n"
                )
                os.write(2, message.encode())
                os._exit(1)
