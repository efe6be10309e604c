"""Turns SIGTERM and Ctrl-C into a request that the run honours between steps."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass
class StopRequest:
    signal_number: int = 0


@contextmanager
def catch_stop_signals(request: StopRequest) -> Iterator[None]:
    def remember(number: int, _: object) -> None:
        request.signal_number = number

    previous = {n: signal.signal(n, remember) for n in (signal.SIGTERM, signal.SIGINT)}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
