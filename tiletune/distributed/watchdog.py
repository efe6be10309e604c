"""The watchdog: detects a stall or a failed rank, saves what it can, and ends every rank.

A job has stalled only if no rank makes progress, so a slow rank is waited for. Time is counted in
the watchdog's ticks, so suspending and continuing a whole job causes no timeout.
"""

import faulthandler
import json
import os
import sys
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from tempfile import gettempdir
from threading import Event, Lock, Thread, current_thread
from typing import NamedTuple, NoReturn, Protocol

import torch.distributed as dist

from dtensor_ext._torch_internals import flight_recorder_dump
from tiletune.distributed.collectives import (
    LostContact,
    all_gather_objects,
    rank_and_size,
    shareable,
)
from tiletune.distributed.failures import append, explained
from tiletune.distributed.heartbeat import HEARTBEAT, set_stage, signs_of_progress
from tiletune.errors import UserError, printable

_SECONDS_TO_AGREE = 60.0
# How long a rank has to reach its own error after another rank's alarm.
_GRACE_SECONDS = 5.0
_SECONDS_TO_SHARE_A_FAILURE = 15.0


class Status(NamedTuple):
    ticks: int  # how often the rank's watchdog has woken
    stage: str
    waits: bool


class StatusStore:
    """The ranks' heartbeats. Collective to create. A poll reads a few keys at any world size."""

    def __init__(self) -> None:
        self.rank, self.size = rank_and_size()
        store: dist.Store = dist.HashStore()
        if self.size > 1:
            assert dist.group.WORLD is not None
            # Clone the connection, since the main thread may block the shared one in new_group.
            store = dist.group.WORLD.get_group_store().clone()
        self._store = dist.PrefixStore(all_gather_objects(uuid.uuid4().hex)[0], store)
        self.post(Status(0, "the start", waits=False))
        all_gather_objects(None)

    def post(self, status: Status) -> None:
        self._store.set(f"status/{self.rank}", json.dumps(status))

    def status_of(self, rank: int) -> Status:
        return Status(*json.loads(self._store.get(f"status/{rank % self.size}")))

    def add_progress(self, moved: bool) -> int:
        """Returns the progress counter of the whole job."""
        return self._store.add("progress", int(moved))

    def raise_alarm(self, cause: str) -> str:
        """Returns the first cause that any rank gave."""
        return str(json.loads(self._store.compare_set("alarm", "", json.dumps(cause))))

    def alarm(self) -> str | None:
        return json.loads(self._store.get("alarm")) if self._store.check(["alarm"]) else None

    def all_can_save(self, step: int | None) -> bool:
        """Whether every rank has consistent weights of this step. Call it at most once per rank."""
        self._store.add(f"holds/{step}", 1)
        self._store.add("holds", 1)
        deadline = time.monotonic() + _SECONDS_TO_AGREE
        while step is not None and time.monotonic() < deadline:
            answers, alike = self._store.add("holds", 0), self._store.add(f"holds/{step}", 0)
            if alike == self.size or alike < answers:
                return alike == self.size
            time.sleep(0.02)
        return False


class Rescuer(Protocol):
    """Saves after a failure. Called from any thread, maybe while the main one is blocked."""

    def hold(self) -> int | None:
        """Blocks further updates, and returns the weights' step. None if they are inconsistent."""

    def rescue(self) -> str:
        """Collective. Saves a checkpoint, and returns a message for the user."""


class _IdleTimer:
    def __init__(self, interval: float) -> None:
        self._interval, self._seconds = interval, 0.0
        self._value: object = None

    def seconds_at(self, value: object) -> float:
        """How long `value` has been unchanged. Call it once per tick. None resets the timer."""
        still = value is not None and value == self._value
        self._value, self._seconds = value, self._seconds + self._interval if still else 0.0
        return self._seconds


class _Watchdog:
    def __init__(self, timeout: float) -> None:
        self.rescuer: Rescuer | None = None
        self._timeout, self._interval = timeout, min(timeout / 8, 1.0)
        self._store, self._ticks = StatusStore(), 0
        self._closed, self._leaving, self._has_left = Event(), Lock(), False
        self._watcher = _start(partial(self._watch, current_thread()))
        _start(self._watch_the_watcher)

    def close(self) -> None:
        self._closed.set()
        self._watcher.join(self._interval)

    def leave_with(self, error: Exception) -> Exception:
        """Handles a failure of the main thread, and returns the error to raise."""
        if self._has_left:
            return error
        self._leaving.acquire()  # blocks for ever if the watchdog is already ending this process
        self._has_left = True
        error = explained(error)
        with suppress(dist.DistError):
            lost = isinstance(error, LostContact)
            if not lost:
                self._store.raise_alarm(str(shareable(error)))
            elif cause := self._store.alarm():
                error = UserError(cause)
            if remark := self._rescue(possible=not lost):
                append(error, remark)
        return error

    def _rescue(self, possible: bool) -> str:
        rescuer = self.rescuer if possible else None
        agreed = self._store.all_can_save(rescuer.hold() if rescuer else None)
        return rescuer.rescue() if rescuer and agreed else ""

    def _watch(self, main: Thread) -> None:
        store, signs = self._store, signs_of_progress(main)
        job, neighbour, alarm, failure = (_IdleTimer(self._interval) for _ in range(4))
        with suppress(dist.DistError):  # the store is gone, which the other thread will notice
            while not self._closed.wait(self._interval):
                self._ticks += 1
                store.post(Status(self._ticks, HEARTBEAT.stage, HEARTBEAT.waits > 0))
                earlier, signs = signs, signs_of_progress(main)
                moved = signs != earlier or HEARTBEAT.without_timeout > 0
                idle = job.seconds_at(store.add_progress(moved))
                silent = neighbour.seconds_at(store.status_of(store.rank + 1).ticks)
                cause, own = store.alarm(), HEARTBEAT.failure
                if failure.seconds_at(own) > _SECONDS_TO_SHARE_A_FAILURE and own:
                    store.raise_alarm(str(shareable(explained(own))))
                if max(idle, silent) > 2 * self._timeout + _GRACE_SECONDS:
                    _exit(f"{cause or 'The job stalled.'} A last save made no progress.")
                elif max(idle, silent) > self._timeout:
                    self._end_with(self._name_the_stall)
                elif alarm.seconds_at(cause) > _GRACE_SECONDS:
                    self._end_with(lambda: (self._store.alarm() or "", True))

    def _watch_the_watcher(self) -> None:
        """Exits if `_watch` hangs: a call to a store whose host has vanished never returns."""
        ticks = _IdleTimer(self._interval)
        while not self._closed.wait(self._interval):
            if ticks.seconds_at(self._ticks) > self._timeout:
                _exit(
                    f"Rank {self._store.rank} has not reached the job's first node for "
                    f"{self._timeout:g} s. Check the network, then run the same command."
                )

    def _end_with(self, find_cause: Callable[[], tuple[str, bool]]) -> None:
        """Saves and exits, unless already leaving. In a new thread, so the heartbeat goes on."""

        def end() -> NoReturn:
            try:
                cause, all_live = find_cause()
                _say(f"error: {cause}")
                if remark := self._rescue(possible=all_live):
                    _say(remark)
            finally:
                os._exit(1)

        if self._leaving.acquire(blocking=False):
            _start(end)

    def _name_the_stall(self) -> tuple[str, bool]:
        ranks = range(self._store.size)
        before = [self._store.status_of(rank) for rank in ranks]
        time.sleep(3 * self._interval)
        after = [self._store.status_of(rank) for rank in ranks]
        silent = [rank for rank in ranks if before[rank].ticks == after[rank].ticks]
        stuck = silent or [rank for rank in ranks if not after[rank].waits] or ranks
        if self._store.rank in stuck:
            faulthandler.dump_traceback(sys.__stderr__ or 2)
        trace = _dump_flight_recorder(self._store.rank)
        by_stage = defaultdict(list)
        for rank in stuck:
            by_stage[after[rank].stage].append(str(rank))
        answered = ", and last answered" if silent else ""
        findings = " ".join(
            f"{'Ranks' if len(names) > 1 else 'Rank'} {', '.join(names)} made no progress for "
            f"{self._timeout:g} s{answered} in {stage}."
            for stage, names in by_stage.items()
        )
        remedy = (
            "If that is only slow, raise mesh.timeout (--timeout for convert). Otherwise a rank, "
            "a disk or a link has failed: run the same command again."
            f" torch's flight recorder has each rank's last collectives in {trace}RANK."
        )
        return self._store.raise_alarm(f"{findings} {remedy}"), not silent


_active: list[_Watchdog] = []


@contextmanager
def watched(timeout: float) -> Iterator[None]:
    """Collective. Runs the block under a watchdog. If nested, the outer timeout applies."""
    if _active:
        yield
        return
    set_stage("the start")
    _active.append(_Watchdog(timeout))
    try:
        with rescued_by(None):
            yield
            all_gather_objects(None)  # no rank succeeds unless all do
    finally:
        _active.pop().close()


@contextmanager
def shorter_timeout(seconds: float) -> Iterator[None]:
    """Caps the watchdog's timeout, for a block that is quick whatever the model's size."""
    usual = [(watchdog, watchdog._timeout) for watchdog in _active]
    for watchdog, timeout in usual:
        watchdog._timeout = min(timeout, seconds)
    try:
        yield
    finally:
        for watchdog, timeout in usual:
            watchdog._timeout = timeout


@contextmanager
def rescued_by(rescuer: Rescuer | None) -> Iterator[None]:
    """Within `watched`. If any rank fails in the block, every rank's rescuer is called."""
    [watchdog] = _active
    watchdog.rescuer = rescuer
    try:
        yield
    except Exception as error:
        reported = watchdog.leave_with(error)
        if reported is error:
            raise
        raise reported from error
    finally:
        watchdog.rescuer = None


def _dump_flight_recorder(rank: int) -> str:
    """Writes this rank's dump for `torchfrtrace`, and returns the prefix of its path."""
    prefix = os.environ.get("TORCH_FR_DUMP_TEMP_FILE") or f"{gettempdir()}/tiletune-collectives-"
    with suppress(OSError):
        Path(f"{prefix}{rank}").write_bytes(flight_recorder_dump())
    return prefix


def _start(work: Callable[[], None]) -> Thread:
    thread = Thread(target=work, name="watchdog", daemon=True)
    thread.start()
    return thread


def _say(message: str) -> None:
    os.write(2, f"{printable(message)}\n".encode())


def _exit(cause: str) -> NoReturn:
    _say(f"error: {cause}")
    os._exit(1)
