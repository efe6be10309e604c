"""How a process ends: one message for an expected error, and a status that says what happened."""

import atexit
import gc
import logging
import os
import signal
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO

from checkpoint.errors import ExpectedError
from tiletune.errors import printable

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
# torchrun kills all ranks once one exits, so the others give rank 0 this long to print its error.
_SECONDS_FOR_RANK_ZERO = 5.0


@contextmanager
def clean_exit() -> Iterator[None]:
    quiet_dependencies()
    atexit.register(gc.freeze)  # or the last collections spend most of a second on torch's objects
    try:
        yield
    except ExpectedError as error:
        _report(f"error: {error}")
        raise SystemExit(1) from None
    except KeyboardInterrupt:
        raise SystemExit(130) from None
    except BrokenPipeError:  # as with `generate | head`
        abandon(sys.stdout)
        raise SystemExit(128 + signal.SIGPIPE) from None


def abandon(stream: TextIO) -> None:
    """Redirects a broken pipe to /dev/null, or Python's last flush would change the exit status."""
    with suppress(OSError, ValueError), open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


def _report(message: str) -> None:
    """Print on rank 0. Another rank prints only if rank 0 has had its turn and said nothing."""
    rank = int(os.environ.get("RANK", "0"))
    # Rank 0 leaves a marker in torchrun's folder for this attempt, since its exit may be slow.
    error_file = os.environ.get("TORCHELASTIC_ERROR_FILE")
    said = Path(error_file).parent.with_name("reported") if error_file else None
    if rank:
        signal.signal(signal.SIGTERM, lambda *_: os._exit(1))
        time.sleep(_SECONDS_FOR_RANK_ZERO)
        if said and said.exists():
            return
        message = f"[rank {rank}] {message}"
    print(printable(message), file=sys.stderr, flush=True)
    if said and not rank:
        with suppress(OSError):
            said.touch()


def quiet_dependencies() -> None:
    """Silence import-time notices about parts of torchao and torchtune that we never use."""
    logging.getLogger("torchao").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module=r"torch(ao|tune)\b")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
