"""Garbage collection in the tests, and in each process that they start, which imports this first.

By default it takes a quarter of importing torch and exiting, and a tenth of the tests' time.
"""

import atexit
import gc

gc.set_threshold(1_000_000)
atexit.register(gc.freeze)  # for torchrun, pytest and data workers, which have no clean_exit


def imports_are_done():
    gc.freeze()  # which also spares a forked rank from copying every page of the server's
    gc.set_threshold(50_000)
