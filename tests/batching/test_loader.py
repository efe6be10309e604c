import multiprocessing
import os
import signal
from contextlib import suppress
from unittest.mock import patch

import numpy as np
import psutil
import pytest
import torch
from PIL import Image

from checkpoint.opening import describe
from checkpoint.ranks.agreement import rank_and_size
from tests.support.runs import ROWS, write_dataset
from tiletune.batching.loader import Shares
from tiletune.batching.order import BatchOrder
from tiletune.data.config import DataConfig
from tiletune.data.dataset import open_dataset
from tiletune.data.processing.processor import Processor

CPU = torch.device("cpu")


def shares_of(model, path):
    description, config = describe(str(model)), DataConfig(str(path))
    order = BatchOrder(np.arange(len(ROWS)), len(ROWS), seed=0)
    processor = Processor(description, config, "03 Feb 2031")
    return Shares(open_dataset(config), order, processor, description.spec, 2, *rank_and_size())


def count_opens(model, path, workers):
    """In this rank and its workers, over more steps than they take ahead."""
    shares, steps = shares_of(model, path), range(1, 5)
    opens, opener = multiprocessing.Value("i"), Image.open

    def counted(*args, **options):
        with opens.get_lock():
            opens.value += 1
        return opener(*args, **options)

    with patch.object(Image, "open", counted):
        loaded = list(shares.prefetch(steps, workers, CPU, fork=True))
    for step, share in zip(steps, loaded, strict=True):
        unaided = shares[step]
        assert (share.counts, share.batch_digest) == (unaided.counts, unaided.batch_digest)
    return opens.value / len(steps)


@pytest.mark.parametrize("workers", [0, 1])
def test_the_ranks_open_an_image_once_for_its_size_and_once_for_its_pixels(
    workers, tiny, ranks, tmp_path
):
    rows = [
        row | {"images": [f"1x{n % 4 + 1}-{n}-{i}.png" for i in range(len(row["images"]))]}
        for n, row in enumerate(ROWS)
    ]
    opens = ranks(2).run(count_opens, tiny(), write_dataset(tmp_path, rows, distinct=True), workers)
    assert sum(opens) == 2 * sum(len(row["images"]) for row in ROWS)


def test_workers_end_with_a_rank_that_is_killed(tiny, tmp_path):
    shares = shares_of(tiny(), write_dataset(tmp_path))
    ours, theirs = multiprocessing.Pipe()

    def rank():
        loaded = shares.prefetch(range(1, 99), 2, CPU, fork=True)
        next(loaded)
        theirs.send("loading")
        theirs.recv()

    process = multiprocessing.get_context("fork").Process(target=rank)
    process.start()
    assert ours.poll(60)
    workers = psutil.Process(process.pid).children()
    os.kill(process.pid, signal.SIGKILL)

    def is_alive(worker):
        with suppress(psutil.NoSuchProcess):
            return worker.status() != psutil.STATUS_ZOMBIE

    for _ in range(300):
        if not (alive := list(filter(is_alive, workers))):
            break
        psutil.wait_procs(alive, timeout=0.1)
    for worker in alive:
        worker.kill()
    process.join()
    assert (len(workers), alive) == (2, [])
