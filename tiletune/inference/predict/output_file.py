"""predictions.jsonl as `predict` grows it, and the two hidden files by which it resumes.

The journal's first line says which model answers. Each later one has the digests of a row, of its
line and of its images. The journal is written first, so a prediction that it lacks is an edit.

The pending file holds the replies that finished before an earlier row's reply.
"""

import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from itertools import takewhile
from pathlib import Path
from typing import Any

import xxhash

from checkpoint.storage.durable import locked, write_whole
from tiletune.data.conversation import BadRow, ImageRef, RowProblem
from tiletune.data.dataset import Dataset
from tiletune.data.files.image_file import content_of
from tiletune.data.processor import REMEMBERED_IMAGES, Processor
from tiletune.distributed.heartbeat import heartbeat
from tiletune.errors import UserError
from tiletune.inference.records import PREDICTIONS, Record, as_line, record_of
from tiletune.inference.request import Reply

JOURNAL, PENDING = ".predictions.journal", ".predictions.pending"
LIMIT, MIN_CONFIDENCE = "--max-new-tokens", "--min-confidence"
_SKIPPED = "skipped"  # in place of a line's digest


Digests = tuple[str, str]  # of a row's columns, and of its images' bytes


def row_digests(
    dataset: Dataset, row: int, content_of: Callable[[ImageRef], int] = content_of
) -> Digests:
    try:
        conversation = dataset[row]
    except BadRow:
        return "bad", "bad"
    names = {"images": [image.identity for image in conversation.images]}
    columns = as_line(record_of(conversation, dataset.cells(row)) | names)
    contents = []
    with suppress(RowProblem):
        contents = list(map(content_of, conversation.images))
    return _digest(columns), _digest(repr(contents).encode())


class RowDigests:
    """By a row's position among `rows`."""

    def __init__(self, dataset: Dataset, rows: Sequence[int], processor: Processor) -> None:
        self._dataset, self._rows, self._processor = dataset, rows, processor
        self._content_of = lru_cache(REMEMBERED_IMAGES)(content_of)
        self.known: dict[int, Digests] = {}  # from the workers, until the row is written

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, position: int) -> Digests:
        row = self._rows[position]
        return self.known.get(position) or row_digests(self._dataset, row, self._content_of)

    def origin(self, position: int) -> str:
        try:
            return self._dataset[self._rows[position]].origin
        except BadRow as error:
            return error.origin

    def can_be_answered(self, position: int) -> bool:
        with suppress(BadRow):
            question = self._dataset[self._rows[position]].prompt()
            return bool(self._processor.load(self._processor.prepare_prompt(question)))
        return False


class PredictionFile:
    """Rows are given by their positions."""

    def __init__(self, folder: Path, identity: Mapping[str, Any], rows: RowDigests) -> None:
        self.path, self._journal = folder / PREDICTIONS, folder / JOURNAL
        self._pending, self._identity, self.rows = folder / PENDING, identity, rows
        self.written = self.skipped = self.cut = self.looped = self.by_fallback = 0
        self._in_cascade = identity[MIN_CONFIDENCE] is not None
        self.recorded = 0  # rows that the journal held at the start
        self._kept: tuple[list[str], int] | None = None

    @property
    def done(self) -> int:
        return self.written + self.skipped

    def resume(self) -> dict[int, Reply]:
        """Keeps the lines up to the first row to answer anew. Returns the later rows' replies."""
        kept, size = list[str](), 0
        if not self.path.exists():
            self._pending.unlink(missing_ok=True)
        elif self.path.stat().st_size or self._pending.exists():
            kept, size = self._check_lines()
        self._kept = kept, size
        if self.done >= self.recorded:
            self._cut_back()
        return self._pending_replies()

    def _cut_back(self) -> None:
        if self._kept:
            (entries, size), self._kept = self._kept, None
            if self.path.exists():
                os.truncate(self.path, size)
            write_whole(self._journal, as_line(dict(self._identity)).decode() + "".join(entries))
            self.path.touch()

    def add(self, records: Sequence[Record | None]) -> None:
        """The next rows' records. None stands for one that is skipped."""
        self._cut_back()
        lines = [as_line(record) if record else b"" for record in records]
        entries = []
        for position, line in enumerate(lines, self.done):
            columns, images = self.rows[position]
            self.rows.known.pop(position, None)
            entries.append(f"{columns} {_digest(line) if line else _SKIPPED} {images}\n")
        _append(self._journal, "".join(entries).encode(), durably=True)
        _append(self.path, b"".join(lines))
        for line in lines:
            self._count(line)
        if self.done == len(self.rows):
            self._pending.unlink(missing_ok=True)

    def hold(self, replies: Mapping[int, Reply], *, durably: bool = False) -> None:
        """Keep replies that cannot be written yet."""
        entries = (
            [at, *self.rows[at], self._identity[LIMIT], reply] for at, reply in replies.items()
        )
        if replies:  # each starts a line of its own, whatever a kill left of the one before
            text = "".join(f"\n{json.dumps(entry)}" for entry in entries)
            _append(self._pending, text.encode(), durably)

    def _check_lines(self) -> tuple[list[str], int]:
        """The journal's entries that stay, and the size of their lines."""
        header, *entries = [*_whole_lines(self._journal)] or ["{}"]
        limit_has_risen = self._check_identity(json.loads(header))
        later: dict[int, Reply] | None = None  # once a row is to be answered anew
        size = matched = 0
        with self.path.open("rb") as lines:
            line = lines.readline()
            for position, entry in enumerate(entries):
                heartbeat()
                columns, line_digest, *images = entry.split()
                own = b"" if line_digest == _SKIPPED else line
                if line_digest not in (_SKIPPED, _digest(line)):
                    if not (rest := line + lines.read()) or _is_torn(rest, line_digest):
                        line = b""
                    break
                if own:
                    self._check_row(position, columns, images)
                    matched, line = matched + 1, lines.readline()
                    again = limit_has_risen and _is_marked(own, "cut")
                else:
                    again = position < len(self.rows) and self.rows.can_be_answered(position)
                if again:
                    later = later or {}
                elif later is None:
                    self._count(own)
                    size += len(own)
                elif own:
                    later[position] = Reply.of_fields(json.loads(own), self._in_cascade)
        if line:
            raise UserError(
                f"{self.path} has been edited or saved anew, at line {matched + 1:,} or later, and "
                "going on could lose that. Choose another output_dir, or move the file elsewhere."
            )
        self.hold(later or {}, durably=True)
        self.recorded = self.done if later is None else min(len(entries), len(self.rows))
        return entries[: self.done], size

    def _check_identity(self, stored: Mapping[str, Any]) -> bool:
        """Whether --max-new-tokens has risen. Any other change is refused."""
        # Release 002c9a1 did not mark cut replies, nor state the version.
        has_risen = "format_version" in stored and self._identity[LIMIT] > stored[LIMIT]
        for key, was in stored.items():
            now = self._identity.get(key, was)
            if now != was and not (key == LIMIT and has_risen):
                is_digest = key.startswith("the ")
                change = "has changed" if is_digest else f"was {was} and is now {now}"
                raise self._of_another_job(f"{key} {change}")
        return has_risen

    def _check_row(self, position: int, columns: str, images: list[str]) -> None:
        if position >= len(self.rows):
            raise self._of_another_job("the data has lost rows")
        now = self.rows[position]
        if now[0] != columns:
            raise self._of_another_job(f"{self.rows.origin(position)} is not the row that it was")
        if images not in ([], [now[1]]):
            raise self._of_another_job(f"an image of {self.rows.origin(position)} has changed")

    def _pending_replies(self) -> dict[int, Reply]:
        replies = {}
        for line in self._pending.read_bytes().splitlines() if self._pending.exists() else ():
            heartbeat()
            with suppress(ValueError, TypeError):  # a kill may have cut the line short
                position, columns, images, limit, fields = json.loads(line)
                reply = Reply(*fields)
                is_wanted = self.done <= position < len(self.rows)
                is_current = is_wanted and self.rows[position] == (columns, images)
                if is_current and (limit == self._identity[LIMIT] or not reply.is_cut):
                    replies[position] = reply
        return replies

    def _count(self, line: bytes) -> None:
        self.written += bool(line)
        self.skipped += not line
        self.cut += _is_marked(line, "cut")
        self.looped += _is_marked(line, "looped")
        self.by_fallback += self._in_cascade and _is_marked(line, "fallback")

    def _of_another_job(self, difference: str) -> UserError:
        return UserError(
            f"{self.path} holds other predictions: {difference}. Restore that to resume, "
            "or choose another output_dir."
        )


@contextmanager
def claim_predictions(folder: Path) -> Iterator[None]:
    path = folder / PREDICTIONS
    if folder.is_file():
        raise UserError(f"output_dir is the file {folder}. Give a folder, for {PREDICTIONS}.")
    folder.mkdir(parents=True, exist_ok=True)
    if path.exists() and not (folder / JOURNAL).exists():
        raise UserError(
            f"predict would replace {path}, which it did not write. Choose another output_dir."
        )
    with locked(folder):
        yield


def _append(path: Path, content: bytes, durably: bool = False) -> None:
    with path.open("ab") as file:
        file.write(content)
        if durably:
            file.flush()
            os.fsync(file.fileno())


def _digest(line: bytes) -> str:
    return xxhash.xxh3_64_hexdigest(line)


def _is_marked(line: bytes, field: str) -> bool:
    return f'"{field}": true'.encode() in line and json.loads(line).get(field) is True


def _whole_lines(path: Path) -> Iterator[str]:
    """A crash of the machine can leave zeros where a line was."""
    lines = path.read_bytes().decode(errors="replace").split("\n")[:-1]
    return (f"{line}\n" for line in takewhile(lambda line: "\0" not in line, lines))


def _is_torn(rest: bytes, line_digest: str) -> bool:
    """Whether the file's end is what a crash leaves: the start of a line, and perhaps zeros."""
    start = rest.rstrip(b"\0")
    if _digest(start + b"\n") == line_digest:
        return True
    is_one_line = b"\0" not in start and b"\n" not in start and b"\r" not in start
    return not start or (is_one_line and start.startswith(b"{") and not _is_object(start))


def _is_object(text: bytes) -> bool:
    """Whether the text is a whole prediction, even one that an edit has made invalid JSON."""
    return text.rstrip().endswith(b"}") and b'"prediction"' in text
