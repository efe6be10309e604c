"""How a process ends: one message for an expected error, and a status that says what happened."""

import logging
import os
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from tiletune.errors import EXPECTED_ERRORS, printable

# torchrun ends every rank once one has exited, so the others give rank 0 this long to speak.
_SECONDS_FOR_RANK_ZERO = 5.0


@contextmanager
def clean_exit() -> Iterator[None]:
    _quiet_dependencies()
    try:
        yield
    except EXPECTED_ERRORS as error:
        _report(f"error: {error}")
        raise SystemExit(1) from None
    except KeyboardInterrupt:
        raise SystemExit(130) from None


def _report(message: str) -> None:
    """Print on rank 0. Another rank prints only if it is still alive once rank 0 had its turn."""
    rank = int(os.environ.get("RANK", "0"))
    if rank:
        import signal

        signal.signal(signal.SIGTERM, lambda *_: os._exit(1))
        time.sleep(_SECONDS_FOR_RANK_ZERO)
        message = f"[rank {rank}] {message}"
    print(printable(message), file=sys.stderr, flush=True)


def _quiet_dependencies() -> None:
    """Silence import-time notices about parts of torchao and torchtune that we never use."""
    logging.getLogger("torchao").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module=r"torch(ao|tune)\b")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
