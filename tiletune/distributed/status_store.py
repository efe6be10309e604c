"""What the ranks' watchdogs tell each other. It works while the ranks sit in a collective."""

import json
import time
import uuid
from typing import NamedTuple

import torch.distributed as dist

from tiletune.distributed.collectives import all_gather_objects, rank_and_size

_SECONDS_TO_AGREE = 60.0


class Status(NamedTuple):
    ticks: int  # how often the rank's watchdog has woken
    stage: str
    waits: bool


class StatusStore:
    """Collective to create. A look costs a few keys, however many ranks there are."""

    def __init__(self) -> None:
        self.rank, self.size = rank_and_size()
        store: dist.Store = dist.HashStore()
        if self.size > 1:
            assert dist.group.WORLD is not None
            # A connection of its own, since the rank's may be held by a wait for a new group.
            store = dist.group.WORLD.get_group_store().clone()
        self._store = dist.PrefixStore(all_gather_objects(uuid.uuid4().hex)[0], store)
        self.post(Status(0, "the start", waits=False))
        all_gather_objects(None)

    def post(self, status: Status) -> None:
        self._store.set(f"status/{self.rank}", json.dumps(status))

    def status_of(self, rank: int) -> Status:
        return Status(*json.loads(self._store.get(f"status/{rank % self.size}")))

    def add_progress(self, moved: bool) -> int:
        """Returns the whole job's."""
        return self._store.add("progress", int(moved))

    def raise_alarm(self, cause: str) -> str:
        """Returns the first cause that any rank gave."""
        return str(json.loads(self._store.compare_set("alarm", "", json.dumps(cause))))

    def alarm(self) -> str | None:
        return json.loads(self._store.get("alarm")) if self._store.check(["alarm"]) else None

    def all_hold(self, step: int | None) -> bool:
        """Whether every rank has sound weights of this step. Each may ask once."""
        self._store.add(f"holds/{step}", 1)
        self._store.add("holds", 1)
        deadline = time.monotonic() + _SECONDS_TO_AGREE
        while step is not None and time.monotonic() < deadline:
            answers, alike = self._store.add("holds", 0), self._store.add(f"holds/{step}", 0)
            if alike == self.size or alike < answers:
                return alike == self.size
            time.sleep(0.02)
        return False
