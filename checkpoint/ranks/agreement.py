"""Makes ranks fail together, so that none waits in a collective for one that has given up."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

from checkpoint.errors import CheckpointError

T = TypeVar("T")
# None stands for the default group, or for this process alone if there is no group.
Group = dist.ProcessGroup | None
# How long a rank may wait for another's download, load or save.
PATIENCE = timedelta(hours=12)


def rank_and_size(group: Group = None) -> tuple[int, int]:
    if not dist.is_initialized():
        return 0, 1
    return dist.get_rank(group), dist.get_world_size(group)


def from_every_rank(value: T, group: Group = None) -> list[T]:
    """Each rank's value in rank order, sent over the group's CPU backend."""
    _, size = rank_and_size(group)
    if size == 1 or dist.get_backend(group) == "fake":  # a plan's other ranks are imaginary
        return [value] * size
    values: list[Any] = [None] * size
    try:
        dist.all_gather_object(values, value, group=group)
    except RuntimeError as error:
        if "gloo/transport" not in str(error):
            raise
        raise CheckpointError(
            "Lost contact with another rank, which has died or stopped answering. "
            "Look for its error in the job's output, then run the same command again."
        ) from error
    return values


@contextmanager
def all_or_none(group: Group = None) -> Iterator[None]:
    """If the block fails on any rank, raise the same CheckpointError on all of them.

    Leaving the block is a barrier. A rank that fails skips the rest of the block, so a collective
    on the same group must not follow anything in it that can fail on one rank alone.
    """
    failure: Exception | None = None
    try:
        yield
    except Exception as error:
        failure = error
    rank, _ = rank_and_size(group)
    causes = from_every_rank(None if failure is None else _explain(failure, rank), group)
    for cause in causes:
        if cause is not None:
            raise CheckpointError(cause) from failure


def _explain(error: Exception, rank: int) -> str:
    if isinstance(error, CheckpointError):
        return str(error)
    if isinstance(error, OSError):
        where = f" on {error.filename}" if error.filename else ""
        return (
            f"Rank {rank} failed{where}: {error.strerror or error}. "
            "Check the disk's free space, quota and permissions, then run the same command again."
        )
    return f"Rank {rank} failed with {type(error).__name__}: {error}"
