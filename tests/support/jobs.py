"""A tiletune command as ranks of their own, with no launcher to end them, and faults to give."""

import os
from itertools import count
from pkgutil import resolve_name

import torch.distributed as dist

from tests.support.ranks import process_context
from tiletune import exiting
from tiletune.cli import main
from tiletune.distributed import watchdog


def on_call(target, number, action):
    """From now on, `action` runs before that call of the function with this dotted name."""
    path, _, name = target.rpartition(".")
    owner = resolve_name(path)
    function, calls = getattr(owner, name), count(1)

    def troubled(*args, **kwargs):
        if next(calls) == number:
            action()
        return function(*args, **kwargs)

    setattr(owner, name, troubled)


def _run_rank(rank, variables, arguments, log, prepare):
    os.environ.update(variables, RANK=str(rank), LOCAL_RANK=str(rank))
    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    exiting._SECONDS_FOR_RANK_ZERO = watchdog._GRACE_SECONDS = 0.5
    watchdog._SECONDS_TO_SHARE_A_FAILURE = 2
    if prepare:
        prepare()
    main(arguments)


class Job:
    """`prepare` maps a rank to a function that it calls first."""

    def __init__(self, arguments, log, prepare, size=2):
        self._store = dist.TCPStore("localhost", 0, is_master=True, wait_for_workers=False)
        variables = {
            "WORLD_SIZE": str(size),
            "MASTER_ADDR": "localhost",
            "MASTER_PORT": str(self._store.port),
            "TORCHELASTIC_USE_AGENT_STORE": "True",
        }
        self._log, words = log, list(map(str, arguments))
        self.ranks = [
            process_context().Process(
                target=_run_rank, args=(rank, variables, words, log, prepare.get(rank))
            )
            for rank in range(size)
        ]
        for process in self.ranks:
            process.start()

    def exit_code(self, rank):
        """None if it hangs."""
        self.ranks[rank].join(120)
        return self.ranks[rank].exitcode

    def output(self):
        return self._log.read_text()

    def close(self):
        for process in self.ranks:
            process.kill()
            process.join()
