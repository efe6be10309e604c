"""Object collectives that make ranks fail together, so none waits for one that has given up."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch.distributed as dist

from checkpoint.errors import CheckpointError, ExpectedError
from tiletune.distributed.heartbeat import HEARTBEAT, waiting

T = TypeVar("T")
# None stands for the default group, or for this process alone if there is no group.
Group = dist.ProcessGroup | None
# A collective may wait this long for a slow rank. A watchdog ends the wait for a stuck one.
COLLECTIVE_TIMEOUT = timedelta(hours=12)


class LostContact(CheckpointError):
    def __str__(self) -> str:
        return (
            "Lost contact with another rank, which has died or stopped answering. "
            "Look for its error in the job's output, then run the same command again."
        )


def rank_and_size(group: Group = None) -> tuple[int, int]:
    if not dist.is_initialized():
        return 0, 1
    return dist.get_rank(group), dist.get_world_size(group)


def all_gather_objects(value: T, group: Group = None) -> list[T]:
    """Each rank's value in rank order, sent over the group's CPU backend."""
    _, size = rank_and_size(group)
    if size == 1 or dist.get_backend(group) == "fake":  # a fake process group has no peers
        return [value] * size
    values: list[Any] = [None] * size
    try:
        with waiting():
            dist.all_gather_object(values, value, group=group)
    except RuntimeError as error:
        if not is_lost_contact(error):
            raise
        raise LostContact from error
    return values


@contextmanager
def all_or_none(group: Group = None) -> Iterator[None]:
    """If the block fails on any rank, raise the same error on all of them.

    Leaving the block is a barrier. A rank that fails skips the rest of the block, so a collective
    on the same group must not follow anything in it that can fail on one rank alone.
    """
    failure: Exception | None = None
    try:
        yield
    except LostContact:
        raise
    except Exception as error:
        failure = error
    shared = failure and shareable(failure)
    with _shown_to_watchdog(failure if group is None else None):
        causes = all_gather_objects(shared, group)
    if failure and not isinstance(shared, ExpectedError):
        raise failure
    if cause := next(filter(None, causes), None):
        raise cause from failure


def on_every_rank(work: Callable[[], T]) -> list[T]:
    """Each rank's result, in rank order. If one rank fails, all raise its error."""
    with all_or_none():
        result = work()
    return all_gather_objects(result)


def from_rank_zero(work: Callable[[], T]) -> T:
    """Only rank 0 does the work. Every rank gets its result, or raises its error."""
    with all_or_none():
        result = work() if rank_and_size()[0] == 0 else None
    return cast(T, all_gather_objects(result)[0])


def shareable(error: Exception) -> Exception:
    """A picklable error for the other ranks to raise. That of a bug includes its traceback."""
    rank, _ = rank_and_size()
    if isinstance(error, ExpectedError):
        # Use the base class, since subclasses' constructors take more than a message.
        kind = next(k for k in type(error).__mro__ if ExpectedError in k.__bases__)
        shared: Exception = kind(str(error))
        return shared
    if isinstance(error, OSError):
        where = f" on {error.filename}" if error.filename else ""
        return CheckpointError(
            f"Rank {rank} failed{where}: {error.strerror or error}. "
            "Check the disk's free space, quota and permissions, then run the same command again."
        )
    return RuntimeError(f"Rank {rank} failed:\n{''.join(traceback.format_exception(error))}")


def is_lost_contact(error: Exception) -> bool:
    signs = ("gloo/transport", "Connection closed by peer", "Connection reset by peer")
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)


@contextmanager
def _shown_to_watchdog(failure: Exception | None) -> Iterator[None]:
    if failure is None:
        yield
        return
    HEARTBEAT.failure = failure
    try:
        yield
    finally:
        HEARTBEAT.failure = None
