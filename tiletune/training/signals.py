"""Turns SIGTERM, SIGHUP and Ctrl-C into a stop request, which all ranks honour together."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from threading import current_thread, main_thread

from checkpoint.errors import ExpectedError
from tiletune.display import Display
from tiletune.exiting import STOP_SIGNALS


class _Stopped(ExpectedError):
    """The message starts with the signal's name, which is all that crosses between ranks."""


@dataclass
class StopRequest:
    signal_number: int = 0


def stop_for(signal_number: int) -> None:
    if signal_number:
        raise _Stopped(f"{signal.Signals(signal_number).name} stopped the run.")


@contextmanager
def catch_stop_signals(request: StopRequest) -> Iterator[None]:
    def remember(number: int, _: object) -> None:
        request.signal_number = number

    # Python hands signals to the main thread alone.
    caught = list(STOP_SIGNALS) if current_thread() is main_thread() else []
    if caught and signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # under nohup
        caught.remove(signal.SIGHUP)
    previous = {number: signal.signal(number, remember) for number in caught}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


@contextmanager
def exit_when_stopped() -> Iterator[None]:
    try:
        yield
    except _Stopped as stop:
        Display.of_rank().say(f"{stop} The same command resumes.")
        raise SystemExit(128 + signal.Signals[str(stop).partition(" ")[0]]) from None
