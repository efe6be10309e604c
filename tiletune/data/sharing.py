"""Work shared among a rank's spare cores, where a failure leaves nobody waiting."""

import multiprocessing
import os
import sys
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import TypeVar

from checkpoint.ranks.agreement import shareable
from tiletune.errors import UserError

_MOST_PROCESSES = 8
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
    try:
        pipe.send(attempt(job))
    finally:
        os._exit(0)


def _receive(pipe: Connection) -> Result | Exception:
    try:
        outcome: Result | Exception = pipe.recv()
    except EOFError:
        return UserError("A process that checks rows was killed. The machine may be out of memory.")
    return outcome
