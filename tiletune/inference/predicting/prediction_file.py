"""predictions.jsonl as `predict` grows it, and the journal by which it resumes.

The journal's first line says which model answers. Each later one has the digests of a row and of
its line. It reaches the disk first, so a whole line that it does not know is someone's edit.
"""

import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path
from typing import IO, Any

import xxhash

from checkpoint.ranks.pulse import beat
from checkpoint.storage.locking import locked
from tiletune.errors import UserError
from tiletune.inference.row_records import PREDICTIONS, Record, as_line

JOURNAL = ".predictions.journal"
_SKIPPED = b"skipped"  # in place of a line's digest


class PredictionFile:
    def __init__(self, path: Path, lines: IO[bytes], journal: IO[bytes]) -> None:
        self.path, self._lines, self._journal = path, lines, journal
        self.written = self.skipped = 0

    def resume(self, identity: Mapping[str, Any], rows: Iterable[tuple[str, str]]) -> None:
        """Keep the lines that are whole. `rows` has each row's origin and digest."""
        self._journal.seek(0)
        self._lines.seek(0)
        header, line = self._journal.readline(), self._lines.readline()
        if not _is_whole(line):
            self._journal.truncate(0)
            self._lines.truncate(0)
            self._journal.write(as_line(dict(identity)))
            return
        for key, was in (json.loads(header) if _is_whole(header) else {}).items():
            if (now := identity.get(key)) != was:
                raise self._of_another_job(f"{key} was {was} and is now {now}")
        ends, coming = [len(header), 0], iter(rows)
        for entry in takewhile(_is_whole, self._journal):
            beat()
            row_digest, line_digest = entry.split()
            if line_digest != _SKIPPED and line_digest != _digest(line):
                break
            origin, digest = next(coming, ("the data's last row", ""))
            if row_digest != digest.encode():
                raise self._of_another_job(f"{origin} is not the row that it was")
            ends[0] += len(entry)
            if line_digest == _SKIPPED:
                self.skipped += 1
            else:
                self.written += 1
                ends[1] += len(line)
                line = self._lines.readline()
        if _is_whole(line):
            raise self._of_another_job(f"line {self.written + 1:,} has been edited")
        self._journal.truncate(ends[0])
        self._lines.truncate(ends[1])

    def add(self, rows: Sequence[tuple[str, Record | None]]) -> None:
        """Each row's digest and record, or None if it is skipped."""
        lines = [as_line(record) if record else b"" for _, record in rows]
        for (digest, _), line in zip(rows, lines, strict=True):
            self._journal.write(b"%s %s\n" % (digest.encode(), _digest(line) if line else _SKIPPED))
        self._journal.flush()
        os.fsync(self._journal.fileno())
        self._lines.writelines(lines)
        self._lines.flush()
        self.skipped += lines.count(b"")
        self.written += len(lines) - lines.count(b"")

    def _of_another_job(self, difference: str) -> UserError:
        return UserError(
            f"{self.path} holds other predictions: {difference}. Restore that to resume, "
            "or choose another output_dir."
        )


@contextmanager
def open_predictions(folder: Path) -> Iterator[PredictionFile]:
    path = folder / PREDICTIONS
    if folder.is_file():
        raise UserError(f"output_dir is the file {folder}. Give a folder, for {PREDICTIONS}.")
    folder.mkdir(parents=True, exist_ok=True)
    if path.exists() and not (folder / JOURNAL).exists():
        raise UserError(
            f"predict would replace {path}, which it did not write. Choose another output_dir."
        )
    with locked(folder), (folder / JOURNAL).open("a+b") as journal, path.open("a+b") as lines:
        yield PredictionFile(path, lines, journal)


def _digest(line: bytes) -> bytes:
    return xxhash.xxh3_64_hexdigest(line).encode()


def _is_whole(line: bytes) -> bool:
    """A crash of the machine can leave zeros where a line was."""
    return line.endswith(b"\n") and b"\0" not in line
