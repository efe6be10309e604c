"""Work shared among a rank's spare cores, where a failure leaves nobody waiting."""

import multiprocessing
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from multiprocessing import forkserver, resource_tracker
from multiprocessing.connection import Connection
from multiprocessing.context import ForkServerContext
from threading import Lock, Thread
from types import ModuleType
from typing import TypeVar
from unittest.mock import patch

from tiletune.distributed.collectives import shareable
from tiletune.distributed.heartbeat import HEARTBEAT, heartbeat
from tiletune.errors import UserError
from tiletune.exiting import STOP_SIGNALS

_MOST_PROCESSES = 8
_LONGEST_SOCKET_FOLDER = 70  # bytes. The path of a socket has at most 107
_SECONDS_BETWEEN_BEATS = 0.1
# Our own, since it blocks signals, and a program that calls tiletune may need Python's.
_SERVER = forkserver.ForkServer()
_SERVER.set_forkserver_preload(["tiletune.data.batching.dataloader", "tiletune.autotune.memory"])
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


def cores_of_rank() -> int:
    return max(len(os.sched_getaffinity(0)) // int(os.environ.get("LOCAL_WORLD_SIZE", "1")), 1)


def spare_cores() -> int:
    """How many processes may share a job. A daemon can start none."""
    return 1 if multiprocessing.current_process().daemon else min(cores_of_rank(), _MOST_PROCESSES)


def start_fork_server() -> None:
    """It returns at once, and the server imports torch meanwhile.

    A process that is forked from one with threads can deadlock, and every rank has threads.
    """
    environment = {
        # Modules come from where ours did, and never from the user's working folder.
        "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
        "PYTHONSAFEPATH": "1",
        "PYTHONWARNINGS": "ignore:resource_tracker",  # which follows a killed rank's last words
    }
    with _environment(environment):
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        resource_tracker.ensure_running()  # which unblocks two of them
        # The server and its workers inherit the mask, so they outlast a stop signal.
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        is_short = len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_SOCKET_FOLDER
        try:
            with nullcontext() if is_short else patch.object(tempfile, "tempdir", "/tmp"):
                _SERVER.ensure_running()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)


@contextmanager
def fork_server() -> Iterator[ForkServerContext]:
    """For processes that are started within the block. Each should call `adopt_environment`."""
    start_fork_server()
    method = multiprocessing.get_start_method(allow_none=True)
    main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    try:  # with the real __main__, each worker would run the user's script again
        with patch.object(forkserver, "connect_to_new_process", _SERVER.connect_to_new_process):
            yield multiprocessing.get_context("forkserver")
    finally:
        sys.modules["__main__"] = main
        multiprocessing.set_start_method(method, force=True)  # which starting a process fixes


def adopt_environment(of_rank: Mapping[str, str]) -> None:
    """The server has that of its start, and a notebook may have set a proxy since."""
    os.environ.clear()
    os.environ.update(of_rank)


@contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Unlike patch.dict, it never empties the environment under other threads."""
    earlier = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables.keys() - earlier.keys():
            del os.environ[name]
        os.environ.update(earlier)


def in_processes(jobs: Sequence[Callable[[], Result]]) -> list[Result]:
    """Run the first job here and each other in a process. A pool's would outlive a kill."""
    helpers = []
    try:
        for job in jobs[1:]:
            with fork_server() as context:
                ours, theirs = context.Pipe(duplex=False)
                process = context.Process(
                    target=_serve, args=(job, theirs, {**os.environ}), daemon=True
                )
                process.start()
            theirs.close()
            helpers.append((process, ours))
        return results_of([jobs[0](), *(_receive(pipe) for _, pipe in helpers)])
    finally:
        for process, pipe in helpers:
            process.kill()
            process.join()
            pipe.close()


def _serve(job: Callable[[], Result], pipe: Connection, environment: Mapping[str, str]) -> None:
    adopt_environment(environment)
    sending = Lock()
    Thread(target=_relay_beats, args=(pipe, sending, HEARTBEAT.beats), daemon=True).start()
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
            if HEARTBEAT.beats != beats:
                beats = HEARTBEAT.beats
                with sending:
                    pipe.send([])
    os._exit(1)  # the parent is gone


def _receive(pipe: Connection) -> Result | Exception:
    try:
        while not (message := pipe.recv()):
            heartbeat()
    except EOFError:
        return UserError("A process that checks rows was killed. The machine may be out of memory.")
    outcome: Result | Exception = message[0]
    return outcome
