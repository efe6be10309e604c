"""One writer to a folder at a time."""

import errno
import fcntl
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from checkpoint.errors import CheckpointError


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    # A POSIX lock dies with its process, is not inherited by loader workers, and works on NFS.
    with open(folder / ".lock", "a+") as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                file.seek(0)
                raise CheckpointError(
                    f"Another run ({file.read()}) is using {folder}. "
                    "Wait for it, stop it, or choose another output_dir."
                ) from error
        file.truncate(0)
        file.write(f"process {os.getpid()} on {socket.gethostname()}")
        file.flush()
        yield
