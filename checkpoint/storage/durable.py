"""Atomic creation, replacement and deletion of folders, safe against a kill or a power loss.

Unfinished work is kept next to its destination, under a hidden name:

    .NAME.TOKEN.partial   being written
    .NAME.replaced        the previous NAME, during an overwrite
    .NAME.removed         being deleted
"""

import ctypes
import errno
import fcntl
import glob
import os
import secrets
import shutil
import socket
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path

from checkpoint.errors import CheckpointError
from tiletune.distributed.collectives import Group, all_gather_objects, all_or_none, rank_and_size

_TOKEN_BYTES = 4
_AT_FDCWD = -100
_RENAME_EXCHANGE = 2


def sync(path: Path) -> None:
    """Flush a file's bytes, or a folder's entries, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_whole(path: Path, text: str) -> None:
    """Write atomically: a kill leaves either the old content or the new."""
    partial = _hidden(path, "partial")
    partial.write_text(text, encoding="utf-8", errors="backslashreplace")
    sync(partial)
    partial.replace(path)


def sync_tree(folder: Path) -> None:
    for path in (*folder.rglob("*"), folder):
        if not path.is_symlink():
            sync(path)


@contextmanager
def staged(
    destination: Path,
    overwrite: bool = False,
    group: Group = None,
    superseded: Collection[str] = (),
) -> Iterator[Path]:
    """Collective. Yield an empty folder that becomes `destination` once every rank is done.

    The block runs under all_or_none, and on failure the folder is deleted. A rank should fsync
    what it writes, because on a network file system rank 0 cannot do that for it.

    An overwrite deletes the entries that the block wrote again, and those that match a `superseded`
    pattern. All other entries of `destination` are kept.
    """
    destination = destination.resolve()
    # A random name, so that two jobs never mix their files. The later job deletes the other's.
    token = all_gather_objects(secrets.token_hex(_TOKEN_BYTES), group)[0]
    folder = _hidden(destination, f"{token}.partial")
    is_rank_zero = rank_and_size(group)[0] == 0
    with all_or_none(group):
        if is_rank_zero:
            recover(destination)
            _check_free(destination, overwrite)
            folder.mkdir(parents=True)
    try:
        with all_or_none(group):
            yield folder
        with all_or_none(group):
            if is_rank_zero:
                if overwrite:
                    _carry_over(destination, folder, superseded)
                publish(folder, destination, overwrite)
    except BaseException:
        if is_rank_zero:
            shutil.rmtree(folder, ignore_errors=True)
        raise


def publish(folder: Path, destination: Path, overwrite: bool = False) -> None:
    """Flush `folder` and rename it. `destination` is never a mix of old and new files.

    Where the file system cannot swap two names at once (NFS), a kill can leave `destination`
    absent, with its old content under a hidden name. `recover` puts that back.
    """
    sync_tree(folder)
    _check_free(destination, overwrite)
    if not _is_taken(destination):
        folder.rename(destination)
        sync(destination.parent)
    elif _exchange(folder, destination):
        sync(destination.parent)
        _delete(folder)
    else:
        previous = destination.rename(_hidden(destination, "replaced"))
        folder.rename(destination)
        sync(destination.parent)
        remove(previous)


def remove(folder: Path) -> None:
    """Delete atomically, by renaming the folder first."""
    trash = _hidden(folder, "removed")
    _delete(trash)
    folder.rename(trash)
    sync(folder.parent)
    _delete(trash)


def others(folder: Path, own: Collection[str]) -> list[Path]:
    """The entries that match none of these patterns."""
    entries = sorted(folder.iterdir()) if folder.is_dir() else []
    return [entry for entry in entries if not any(fnmatch(entry.name, name) for name in own)]


def recover(destination: Path) -> None:
    """Undo what a killed writer of `destination` left behind."""
    previous = _hidden(destination, "replaced")
    if previous.exists() and destination.exists():
        remove(previous)
    elif previous.exists():
        previous.rename(destination)
    trash = _hidden(destination, "removed")
    _delete(trash)
    pattern = f".{glob.escape(destination.name)}.{'[0-9a-f]' * 2 * _TOKEN_BYTES}.partial"
    for partial in list(destination.parent.glob(pattern)):
        _delete(partial.rename(trash))  # rename first, or a live writer could publish a part
    _delete(_hidden(previous, "removed"))


def _carry_over(old: Path, new: Path, superseded: Collection[str]) -> None:
    """Copy the user's own files. If they were moved, a kill that discards `new` would lose them."""
    for entry in others(old, [*superseded, *(glob.escape(path.name) for path in new.iterdir())]):
        if entry.is_dir() and not entry.is_symlink():
            shutil.copytree(entry, new / entry.name, symlinks=True)
        else:
            shutil.copy2(entry, new / entry.name, follow_symlinks=False)


def _hidden(path: Path, state: str) -> Path:
    return path.with_name(f".{path.name}.{state}")


def _is_taken(path: Path) -> bool:
    return path.exists() and not (path.is_dir() and not any(path.iterdir()))


def _check_free(destination: Path, overwrite: bool) -> None:
    if _is_taken(destination) and not overwrite:
        raise CheckpointError(
            f"{destination} already exists. Choose another folder, or ask to overwrite it."
        )


def _exchange(first: Path, second: Path) -> bool:
    """Swap two paths atomically. Returns False if the system cannot."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    arguments = (_AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second), _RENAME_EXCHANGE)
    return rename is not None and rename(*arguments) == 0


def _delete(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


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
