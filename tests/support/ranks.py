"""Real ranks with real collectives, kept alive between test cases."""

import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from contextlib import chdir
from datetime import timedelta
from functools import cache
from multiprocessing import forkserver
from multiprocessing.connection import wait
from pathlib import Path
from pickle import dumps, loads
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from tiletune.distributed import mesh as world

ROOT = Path(__file__).parents[2]

# A mesh's groups outlive it and keep polling: a hundred idle ones take a seventh of a core.
shared_mesh = cache(init_device_mesh)


def process_context():
    """For processes that see no GPU."""
    context = multiprocessing.get_context("forkserver")
    # The fork server imports the collected tests once, so that ranks start at once.
    collected = [name for name in sys.modules if name.startswith("tests.")]
    context.set_forkserver_preload([*collected, "tests.support.warm_up"])
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    # Importing torchtune starts CUDA, which a forked process can then neither use nor hide.
    with patch.dict(os.environ, CUDA_VISIBLE_DEVICES="", PYTHONPATH=path), chdir(ROOT):
        forkserver.ensure_running()
    return context


def _take_gpu(rank, size):
    device = torch.device("cuda", rank % torch.cuda.device_count())
    if size > torch.cuda.device_count():
        # NCCL lets ranks share a GPU only if it takes them for different hosts.
        os.environ.update(NCCL_HOSTID=f"rank-{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
        world.local_device = lambda: device
    torch.cuda.set_device(device)


def _serve(rank, size, store, use_gpus, pipe):
    os.environ.update(
        RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size)
    )
    if use_gpus:
        _take_gpu(rank, size)
    torch.set_num_threads(1)
    world.init_device_mesh = shared_mesh
    dist.init_process_group(
        "cpu:gloo,cuda:nccl" if use_gpus else "gloo",
        init_method=f"file://{store}",
        rank=rank,
        world_size=size,
        timeout=timedelta(seconds=300),
    )
    while True:
        try:
            request = pipe.recv_bytes()
        except EOFError:
            os._exit(0)
        if torch.are_deterministic_algorithms_enabled():  # by an earlier test's run
            torch.use_deterministic_algorithms(False)
        try:
            folder, function, args, kwargs = loads(request)
            os.chdir(folder)  # the last test's may be gone
            reply = dumps((True, function(*args, **kwargs)))
        except BaseException:
            reply = dumps((False, traceback.format_exc()))
        pipe.send_bytes(reply)


class Ranks:
    """`size` processes in one process group: NCCL if asked and there is a GPU, otherwise gloo."""

    def __init__(self, size, gpus=False):
        self.size = size
        self.use_gpus = gpus and torch.cuda.is_available()
        self.last_used = time.monotonic()
        self._processes = {}

    def run(self, function, *args, timeout=300, **kwargs):
        """Call a module-level function on every rank, and return the results in rank order."""
        self.last_used = time.monotonic()
        if not self._processes:
            self._start()
        try:
            for pipe in self._processes:
                pipe.send_bytes(dumps((os.getcwd(), function, args, kwargs)))
            return self._collect(time.monotonic() + timeout)
        except BaseException:
            self.close()  # the other ranks may be stuck in a collective
            raise

    def _start(self):
        context = multiprocessing.get_context("spawn") if self.use_gpus else process_context()
        self._folder = tempfile.TemporaryDirectory()
        store = os.path.join(self._folder.name, "store")
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            process = context.Process(
                target=_serve, args=(rank, self.size, store, self.use_gpus, theirs)
            )
            process.start()
            theirs.close()
            self._processes[ours] = process

    def _collect(self, deadline):
        waiting = {pipe: rank for rank, pipe in enumerate(self._processes)}
        results = [None] * self.size
        while waiting:
            ready = wait(list(waiting), max(deadline - time.monotonic(), 0))
            assert ready, f"ranks {sorted(waiting.values())} hang"
            for pipe in ready:
                rank = waiting.pop(pipe)
                succeeded, results[rank] = loads(pipe.recv_bytes())
                assert succeeded, f"rank {rank} failed:\n{results[rank]}"
        return results

    def close(self):
        for pipe, process in self._processes.items():
            process.kill()
            process.join()
            pipe.close()
        if self._processes:
            self._folder.cleanup()
        self._processes = {}
