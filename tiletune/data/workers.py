"""A rank's worker processes, run by torch's DataLoader. None of them outlives the rank.

Results come back in one shared memory file each. With a pipe, the rank would hold the GIL while it
copies pixels, and so launch no kernel. torch's own tensor sharing takes a file descriptor per
tensor, and more of /dev/shm than a container has by default.
"""

import ctypes
import io
import mmap
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from multiprocessing import forkserver, resource_tracker
from multiprocessing.context import ForkServerContext
from multiprocessing.reduction import DupFd
from threading import Thread
from types import ModuleType
from typing import Any, TypeVar
from unittest.mock import patch

import torch
from torch.utils.data import DataLoader

from tiletune.distributed.collectives import shareable
from tiletune.errors import UserError
from tiletune.exiting import STOP_SIGNALS

PREFETCH_FACTOR = 2
_SECONDS_BETWEEN_CHECKS = 0.5  # of whether the rank is alive
_MOST_PROCESSES = 8
_LONGEST_SOCKET_FOLDER = 70  # bytes. The path of a socket has at most 107
# A private fork server, since it blocks signals and a calling program may need the default one.
_SERVER = forkserver.ForkServer()
_SERVER.set_forkserver_preload(["tiletune.data.scan", "tiletune.autotune.memory"])
Result = TypeVar("Result")
_ALIGNMENT = 64


def in_workers(
    work: Callable[[Any], Result], keys: Iterable[Any], workers: int, pin_memory: bool = False
) -> Iterator[Result]:
    """Prefetch `work(key)` for each key, in order. With 0 workers, it runs in this process."""
    with warnings.catch_warnings(), _fork_server() if workers else nullcontext() as context:
        warnings.filterwarnings("ignore", "This DataLoader will create")
        loader = DataLoader(
            _Outcomes(pickle.dumps(work) if workers else work),
            batch_size=None,
            sampler=keys,
            num_workers=workers,
            prefetch_factor=PREFETCH_FACTOR if workers else None,
            collate_fn=InSharedMemory if workers else lambda outcome: outcome,
            pin_memory=pin_memory,
            worker_init_fn=partial(_start_worker, {**os.environ}),
            multiprocessing_context=context,
            generator=torch.Generator(),  # or DataLoader would advance the global RNG
        )
        return _results(iter(loader))


def _results(outcomes: Iterator[Any]) -> Iterator[Any]:
    outcome = None
    try:
        for outcome in outcomes:
            if isinstance(outcome, Exception):
                break
            yield outcome
    except RuntimeError as error:  # from the DataLoader itself: errors of `work` come as values
        raise UserError(f"A data worker was killed, perhaps for lack of memory: {error}") from error
    if isinstance(outcome, Exception):
        raise outcome


class _Outcomes(torch.utils.data.Dataset[Any]):
    """Returns errors as values, since a DataLoader would bury their messages in a traceback."""

    def __init__(self, work: Any) -> None:
        self._work = work  # pickled, so that workers load it in parallel: a tokenizer takes 1 s

    def __getitem__(self, key: Any) -> Any:
        try:
            self._work = pickle.loads(self._work) if isinstance(self._work, bytes) else self._work
            return self._work(key)
        except Exception as error:
            return shareable(error)


def cores_of_rank() -> int:
    return max(len(os.sched_getaffinity(0)) // int(os.environ.get("LOCAL_WORLD_SIZE", "1")), 1)


def spare_cores() -> int:
    """How many worker processes to use. A daemon process cannot start any."""
    return 1 if multiprocessing.current_process().daemon else min(cores_of_rank(), _MOST_PROCESSES)


def start_fork_server() -> None:
    """Start the fork server, which imports torch in the background.

    Forking the rank itself could deadlock, because every rank has threads.
    """
    environment = {
        # Modules come from where ours did, and never from the user's working folder.
        "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
        "PYTHONSAFEPATH": "1",
        "PYTHONWARNINGS": "ignore:resource_tracker",  # it would bury a killed rank's error
    }
    with _environment(environment):
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        resource_tracker.ensure_running()  # this unblocks SIGINT and SIGTERM
        # The server and its workers inherit the mask, so they outlast a stop signal.
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        is_short = len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_SOCKET_FOLDER
        try:
            with nullcontext() if is_short else patch.object(tempfile, "tempdir", "/tmp"):
                _SERVER.ensure_running()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)


@contextmanager
def _fork_server() -> Iterator[ForkServerContext]:
    """Processes started within this context come from tiletune's fork server."""
    start_fork_server()
    method = multiprocessing.get_start_method(allow_none=True)
    main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    try:  # with the real __main__, each worker would run the user's script again
        with patch.object(forkserver, "connect_to_new_process", _SERVER.connect_to_new_process):
            yield multiprocessing.get_context("forkserver")
    finally:
        sys.modules["__main__"] = main
        multiprocessing.set_start_method(method, force=True)  # starting a process had set it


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


def _start_worker(environment: Mapping[str, str], _: int) -> None:
    # The server has the environment of its start, and a notebook may have set a proxy since.
    os.environ.clear()
    os.environ.update(environment)
    Thread(target=_exit_with_the_rank, daemon=True).start()


def _exit_with_the_rank() -> None:
    """Exit when the rank dies or sends SIGTERM. Outlast a job-wide one, so the rank can save."""
    rank = multiprocessing.parent_process()
    assert rank is not None
    # torch's own check watches the fork server, which lives as long as its workers do.
    while rank.is_alive():
        received = signal.sigtimedwait({signal.SIGTERM}, _SECONDS_BETWEEN_CHECKS)
        if received and received.si_pid == rank.pid:
            break
    os._exit(0)


class InSharedMemory:
    """Moves its content's tensors to shared memory. It unpickles as the content, only once."""

    def __init__(self, content: object) -> None:
        stream, spans = io.BytesIO(), []
        with open(_memory_file(), "wb") as file:

            def write(buffer: pickle.PickleBuffer) -> None:
                start = file.seek(-(-file.tell() // _ALIGNMENT) * _ALIGNMENT)
                spans.append(slice(start, start + file.write(buffer.raw())))

            _Pickler(stream, protocol=5, buffer_callback=write).dump(content)
            file.write(b"\0")  # an empty file cannot be mapped
            self._parts = stream.getvalue(), spans, DupFd(file.fileno())

    def __reduce__(self) -> tuple[Any, ...]:
        return _mapped, self._parts


def _memory_file() -> int:
    """From the C library, since conda's Python has no os.memfd_create."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"tiletune-batch", 0)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: object) -> Any:
        """Unlike a tensor, an array hands its memory to `buffer_callback`."""
        if isinstance(value, torch.Tensor):
            return torch.from_numpy, (value.contiguous().numpy(),)
        return NotImplemented


def _mapped(pickled: bytes, spans: list[slice], descriptor: Any) -> Any:
    with open(descriptor.detach(), "r+b") as file:
        memory = memoryview(mmap.mmap(file.fileno(), 0))
    return pickle.loads(pickled, buffers=[memory[span] for span in spans])
