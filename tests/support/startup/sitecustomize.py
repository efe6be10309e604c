"""For the processes that tests start. Collections take a quarter of importing torch and exiting."""

import atexit
import gc

gc.set_threshold(1_000_000)
atexit.register(gc.freeze)
