"""predictions.jsonl as `predict` grows it, and the journal by which it resumes.

The journal's first line says which model answers. Each later one is a row's digest, marked if the
row was skipped. It is written first, so after a kill it knows of every whole prediction.
"""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from checkpoint.ranks.pulse import beat
from tiletune.errors import UserError
from tiletune.inference.row_records import PREDICTIONS, Record, as_line
from tiletune.training.run_folder import locked

JOURNAL = ".predictions.journal"
_SKIPPED = b" skipped"


class PredictionFile:
    def __init__(self, path: Path, lines: IO[bytes], journal: IO[bytes]) -> None:
        self.path, self._lines, self._journal = path, lines, journal
        self.written = self.skipped = 0

    def resume(self, identity: Mapping[str, Any], rows: Iterable[tuple[str, str]]) -> None:
        """Keep the lines that are whole. `rows` has each row's origin and digest."""
        self._journal.seek(0)
        self._lines.seek(0)
        header, first = self._journal.readline(), self._lines.readline()
        if not _is_whole(first):
            self._journal.truncate(0)
            self._lines.truncate(0)
            _append(self._journal, as_line(dict(identity)))
            return
        for key, was in (json.loads(header) if _is_whole(header) else {"the journal": 0}).items():
            if (now := identity.get(key)) != was:
                raise self._of_another_job(f"{key} was {was} and is now {now}")
        self._lines.seek(0)
        ends, coming = (len(header), 0), iter(rows)
        for entry in iter(self._journal.readline, b""):
            beat()
            is_skipped = _SKIPPED in entry
            if not entry.endswith(b"\n") or not (is_skipped or _is_whole(self._lines.readline())):
                break
            origin, digest = next(coming, ("the data's last row", ""))
            if entry.split()[0] != digest.encode():
                raise self._of_another_job(f"{origin} is not the row that it was")
            self.written += not is_skipped
            self.skipped += is_skipped
            ends = self._journal.tell(), self._lines.tell()
        self._journal.truncate(ends[0])
        self._lines.truncate(ends[1])

    def add(self, digest: str, record: Record | None) -> None:
        """None skips the row."""
        _append(self._journal, digest.encode() + _SKIPPED * (record is None) + b"\n")
        if record is None:
            self.skipped += 1
        else:
            _append(self._lines, as_line(record))
            self.written += 1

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


def _append(file: IO[bytes], line: bytes) -> None:
    file.write(line)
    file.flush()


def _is_whole(line: bytes) -> bool:
    """A crash of the machine can leave zeros where a line was."""
    return line.endswith(b"\n") and b"\0" not in line
