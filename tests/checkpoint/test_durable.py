import multiprocessing
import os
import signal
import sys
from itertools import count

import pytest
import torch.distributed as dist

from checkpoint.errors import CheckpointError
from checkpoint.storage import durable

OLD = {"a": "old", "b": "old"}
NEW = {"a": "new", "c": "new"}
NOTES = {"notes": "someone else's"}


def content(folder):
    return {path.name: path.read_text() for path in folder.iterdir()} if folder.exists() else None


def write(destination, files, overwrite=False):
    with durable.staged(destination, overwrite, superseded=["b"]) as folder:
        for name, text in files.items():
            (folder / name).write_text(text)


def killed_at_operation(number, function, *args):
    """Call in a fork that gets SIGKILL before its number-th file operation, if it gets that far."""
    operations = count()

    def watch(event, _):
        on_files = event in {"open", "os.rename", "os.remove", "os.rmdir", "os.mkdir"}
        if on_files and next(operations) == number:
            os.kill(os.getpid(), signal.SIGKILL)

    def run():
        sys.addaudithook(watch)
        function(*args)

    process = multiprocessing.get_context("fork").Process(target=run)
    process.start()
    process.join()
    assert process.exitcode in (0, -signal.SIGKILL)
    return process.exitcode != 0


def overwrite(destination, can_exchange):
    if not can_exchange:
        durable._exchange = lambda first, second: False
    write(destination, NEW, overwrite=True)


def survivors_of_killed_overwrites(folder, can_exchange):
    survivors = []
    for number in count():
        destination = folder / str(number) / "model"
        write(destination, OLD | NOTES)
        if not killed_at_operation(number, overwrite, destination, can_exchange):
            break
        assert content(destination) in (OLD | NOTES, NEW | NOTES, None)
        durable.recover(destination)
        assert list(destination.parent.iterdir()) == [destination]
        survivors.append(content(destination))
    return survivors


@pytest.mark.parametrize("can_exchange", [True, False])
def test_a_kill_at_any_point_of_an_overwrite_leaves_old_or_new(ranks, tmp_path, can_exchange):
    [survivors] = ranks(1).run(survivors_of_killed_overwrites, tmp_path, can_exchange)
    switch = survivors.index(NEW | NOTES)
    assert switch > 0
    assert survivors == [OLD | NOTES] * switch + [NEW | NOTES] * (len(survivors) - switch)


def test_only_an_empty_folder_is_replaced_unasked(tmp_path):
    (tmp_path / "model").mkdir()
    write(tmp_path / "model", OLD)
    with pytest.raises(CheckpointError, match="already exists"):
        write(tmp_path / "model", NEW)
    assert content(tmp_path / "model") == OLD


def test_two_writers_of_one_destination_never_mix_their_files(tmp_path):
    destination = tmp_path / "model [1]"
    with pytest.raises(CheckpointError), durable.staged(destination, overwrite=True) as first:
        (first / "b").write_text("old")
        write(destination, NEW)
        (first / "a").write_text("old")
    assert content(destination) == NEW
    assert list(tmp_path.iterdir()) == [destination]


def fail_while_overwriting(destination):
    with pytest.raises(CheckpointError, match="Rank 1"), durable.staged(destination, True) as new:
        (new / ("part" if dist.get_rank() == 0 else "absent/part")).write_text("new")


def test_one_ranks_failure_leaves_the_destination_as_it_was(ranks, tmp_path):
    write(tmp_path / "model", OLD)
    ranks(2).run(fail_while_overwriting, tmp_path / "model")
    assert os.listdir(tmp_path) == ["model"]
    assert content(tmp_path / "model") == OLD
