import os
import time

from tests.support.ranks import process_context
from tiletune.training.watchdog import Watchdog


def work(log, stuck):
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT), 2)
    watchdog = Watchdog(timeout=0.5, rank=3)
    time.sleep(1)  # a long load
    with watchdog.stage(7, "forward and backward"):
        if stuck:
            time.sleep(600)
    time.sleep(1)  # a long save


def run(log, stuck):
    process = process_context().Process(target=work, args=(log, stuck))
    process.start()
    process.join(120)
    process.kill()
    return process.exitcode, log.read_text()


def test_a_stuck_rank_exits_and_names_the_step_and_the_stage(tmp_path):
    status, message = run(tmp_path / "log", stuck=True)
    assert status == 1
    assert "Rank 3 made no progress for 0.5 s in step 7, forward and backward" in message


def test_long_loads_and_saves_trip_nothing(tmp_path):
    assert run(tmp_path / "log", stuck=False) == (0, "")
