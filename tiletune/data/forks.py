"""Work shared among a rank's spare cores, where a failure leaves nobody waiting."""

import multiprocessing
import os
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from threading import Lock, Thread
from typing import TypeVar

from checkpoint.ranks.agreement import shareable
from checkpoint.ranks.pulse import PULSE, beat
from tiletune.errors import UserError

_MOST_PROCESSES = 8
_SECONDS_BETWEEN_BEATS = 0.1
Result = TypeVar("Result")


def attempt(work: Callable[[], Result]) -> Result | Exception:
    try:
        return work()
    except Exception as error:
        return shareable(error)


def results_of(outcomes: Sequence[Result | Exception]) -> list[Result]:
    results = []
    for outcome in outcomes:
        if isinstance(outcome, Exception):
            raise outcome
        results.append(outcome)
    return results


def spare_cores() -> int:
    """This rank's share of the machine, where forking is safe."""
    if sys.platform != "linux" or multiprocessing.current_process().daemon:
        return 1
    cores = len(os.sched_getaffinity(0)) // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    return min(max(cores, 1), _MOST_PROCESSES)


def in_processes(jobs: Sequence[Callable[[], Result]]) -> list[Result]:
    """Run the first job here and each other in a fork. A pool's workers would outlive a kill."""
    context = multiprocessing.get_context("fork")
    helpers = []
    try:
        for job in jobs[1:]:
            ours, theirs = context.Pipe(duplex=False)
            process = context.Process(target=_serve, args=(job, ours, theirs), daemon=True)
            process.start()
            theirs.close()
            helpers.append((process, ours))
        return results_of([jobs[0](), *(_receive(pipe) for _, pipe in helpers)])
    finally:
        for process, pipe in helpers:
            process.kill()
            process.join()
            pipe.close()


def _serve(job: Callable[[], Result], unused: Connection, pipe: Connection) -> None:
    unused.close()  # so that sending fails if the parent is gone
    sending = Lock()
    Thread(target=_relay_beats, args=(pipe, sending, PULSE.beats), daemon=True).start()
    try:
        outcome = attempt(job)
        sending.acquire()
        pipe.send([outcome])
    finally:
        os._exit(0)


def _relay_beats(pipe: Connection, sending: Lock, beats: int) -> None:
    """As empty messages. The rank's watchdog cannot see a fork's own."""
    with suppress(OSError):
        while True:
            time.sleep(_SECONDS_BETWEEN_BEATS)
            if PULSE.beats != beats:
                beats = PULSE.beats
                with sending:
                    pipe.send([])
    os._exit(1)  # the parent is gone


def _receive(pipe: Connection) -> Result | Exception:
    try:
        while not (message := pipe.recv()):
            beat()
    except EOFError:
        return UserError("A process that checks rows was killed. The machine may be out of memory.")
    outcome: Result | Exception = message[0]
    return outcome
