import errno

import pytest
import torch.distributed as dist

from checkpoint.errors import CheckpointError
from tiletune.distributed.collectives import all_gather_objects, all_or_none


def fail_on_last_rank(error):
    with pytest.raises(CheckpointError) as raised, all_or_none(), all_or_none():
        if dist.get_rank() == dist.get_world_size() - 1:
            raise error
    return all_gather_objects(str(raised.value))


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (OSError(errno.ENOSPC, "No space left", "a.bin"), "Rank 2 failed on a.bin: No space left."),
        (CheckpointError("Download it again."), "Download it again."),
    ],
)
def test_one_ranks_error_is_every_ranks_and_the_group_stays_usable(ranks, error, message):
    messages = ranks(3).run(fail_on_last_rank, error)[0]
    assert messages == [messages[0]] * 3
    assert messages[0].startswith(message)


def test_without_a_group_the_cause_is_kept(tmp_path):
    with pytest.raises(CheckpointError, match="absent: No such file") as raised, all_or_none():
        (tmp_path / "absent").read_bytes()
    assert isinstance(raised.value.__cause__, FileNotFoundError)


def have_a_bug_on_rank_one():
    with pytest.raises((KeyError, RuntimeError)) as raised, all_or_none():
        {0: "fine"}[dist.get_rank()]
    return raised.type, str(raised.value)


def test_a_bug_keeps_its_traceback_on_every_rank(ranks):
    (_, told), (kind, _) = ranks(2).run(have_a_bug_on_rank_one)
    assert kind is KeyError
    assert "Rank 1 failed" in told and "in have_a_bug_on_rank_one" in told and "KeyError: 1" in told
