"""File I/O is a sign of progress, but only that of the rank's own work."""

from threading import Event, Thread

import pytest

from tiletune.distributed.heartbeat import signs_of_progress


@pytest.mark.parametrize(("name", "counts"), [("main", True), ("save", True), ("other", False)])
def test_a_write_counts_in_the_main_thread_and_in_a_save(tmp_path, name, counts):
    go, written, end = Event(), Event(), Event()

    def write():
        go.wait()
        (tmp_path / "file").write_bytes(b"x")
        written.set()
        end.wait()

    writer, idle = Thread(target=write, name=name), Thread(target=end.wait)
    for thread in (writer, idle):
        thread.start()
    main = writer if name == "main" else idle
    before, again = signs_of_progress(main), signs_of_progress(main)
    go.set()
    written.wait()
    after = signs_of_progress(main)
    end.set()
    assert before == again
    assert (after != before) == counts
