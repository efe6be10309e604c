"""A store that holds nothing from workers that have died."""

import os
import time
import uuid
from datetime import timedelta

import torch.distributed as dist

_PATIENCE = timedelta(minutes=30)


def fresh_store() -> tuple[dist.Store, int, int]:
    """The store, this rank and the world size. Without torchrun, there is one rank.

    torchrun keeps its store over a restart, with the old workers' addresses in it, and its nodes
    count restarts differently. So rank 0 draws a new prefix, and hands it to each living rank.
    """
    if "RANK" not in os.environ or os.environ.get("WORLD_SIZE", "1") == "1":
        return dist.HashStore(), 0, 1
    store, rank, size = next(dist.rendezvous("env://", timeout=_PATIENCE))
    token = uuid.uuid4().hex
    if rank == 0:
        _hand_out(store, token, size)
        return dist.PrefixStore(token, store), rank, size
    store.set(f"asks/{rank}", token)
    prefix = store.get(f"answer/{token}").decode()
    store.set(f"{prefix}/joined/{rank}", "")
    return dist.PrefixStore(prefix, store), rank, size


def _hand_out(store: dist.Store, prefix: str, size: int) -> None:
    """A request may be a dead worker's, so answer until the rank itself confirms."""
    deadline = time.monotonic() + _PATIENCE.total_seconds()
    absent = list(range(1, size))
    while absent := [rank for rank in absent if not store.check([f"{prefix}/joined/{rank}"])]:
        if time.monotonic() > deadline:
            raise TimeoutError(f"Ranks {absent} did not start within {_PATIENCE}.")
        for rank in absent:
            if store.check([f"asks/{rank}"]):
                store.set(f"answer/{store.get(f'asks/{rank}').decode()}", prefix)
        time.sleep(0.02)
