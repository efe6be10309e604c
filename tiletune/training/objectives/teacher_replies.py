"""The teacher's replies in a run's folder, and the dataset whose answers they are.

A reply is found by its key: a digest of the teacher, the question and the images' bytes. So no
reply outlives what it depends on, and none has to be deleted.
"""

import os
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import xxhash

from checkpoint.run_layout import TEACHER_REPLIES
from tiletune.data.batching.sampler import Indices
from tiletune.data.conversation import BadRow, Conversation, Turn, as_bad_row
from tiletune.data.dataset import Dataset
from tiletune.data.files.image_file import content_of
from tiletune.distributed.heartbeat import heartbeat
from tiletune.errors import UserError
from tiletune.inference.request import Reply
from tiletune.training.objectives.cache_file import (
    Record,
    append_records,
    end_last_line,
    read_records,
    record_at,
    write_records,
)

_FORMAT_VERSION = 1
NO_REPLY = -1  # in place of a record's offset, if the row has no reply to train on


class DistilledDataset(Dataset):
    """Reads each answer from the teacher's file, so that it too holds an index and no rows."""

    def __init__(self, questions: Dataset, path: Path, offsets: Indices) -> None:
        vars(self).update(vars(questions))
        self._path, self._offsets = path, offsets  # by row id

    def __getitem__(self, index: int) -> Conversation:
        row = super().__getitem__(index)
        if (offset := self._offsets[self.row_id(index)]) == NO_REPLY:
            return replace(row, is_dropped=True)
        if not (record := record_at(self._path, int(offset))):
            raise BadRow(row.origin, f"{self._path} has changed. Run the same command again")
        context = (turn._replace(supervised=False) for turn in row.prompt().turns)
        answer = Turn("assistant", (record["reply"],), supervised=True)
        return replace(row, turns=(*context, answer), accepted=())

    def answered(self, samples: Indices) -> Indices:
        """Those of `samples` that have a reply to train on."""
        offsets = self._offsets[[self.row_id(index) for index in samples]]
        return np.compress(offsets != NO_REPLY, samples)


def reply_key(teacher: Record, row: Conversation) -> str:
    with as_bad_row(row.origin):
        turns = [
            (
                turn.role,
                turn.tool_use,
                [p if isinstance(p, str) else content_of(p) for p in turn.parts],
            )
            for turn in row.prompt().turns
        ]
    return xxhash.xxh3_128_hexdigest(ascii((teacher, row.tools, turns)).encode())


def reply_record(key: str, origin: str, reply: Reply | None, max_tokens: int) -> Record:
    """`reply` is None if the teacher could not take the row."""
    is_final = reply and (reply.is_looped or not reply.is_cut)
    return {
        "row": origin,
        "reply": reply.text.strip() if reply else "",
        "cut": not reply or reply.is_cut,
        "confidence": reply and reply.confidence,
        "retry_above": None if is_final else max_tokens,
        "key": key,
    }


def start_file(folder: Path) -> None:
    path = folder / TEACHER_REPLIES
    if not path.exists():
        write_records(path, [{"format_version": _FORMAT_VERSION}])
    _, first = next(read_records(path), (0, None))
    if first is None:
        raise UserError(f"A run would write to {path}. Move it, or choose another output_dir.")
    if first.get("format_version", 1) > _FORMAT_VERSION:
        raise UserError(f"{path} was written by a newer tiletune. Upgrade to read it.")
    end_last_line(path)


def stored_offsets(folder: Path, keys: Collection[str], max_tokens: int) -> dict[str, int]:
    """For each of `keys` that the teacher need not be asked again."""
    return {
        record["key"]: offset if record["reply"] and not record["cut"] else NO_REPLY
        for offset, record in _replies(folder / TEACHER_REPLIES, keys, max_tokens)
    }


def copy_from_neighbours(folder: Path, keys: set[str], max_tokens: int) -> dict[str, int]:
    """So that a sweep asks its teacher once. Returns how many replies each run gave."""
    copied = {}
    for path in sorted(folder.resolve().parent.glob(f"*/{TEACHER_REPLIES}")) if keys else ():
        found: dict[str, Record] = {}
        with suppress(OSError):
            if path.stat().st_uid == os.getuid():
                found = {record["key"]: record for _, record in _replies(path, keys, max_tokens)}
        if found:
            append_records(folder / TEACHER_REPLIES, found.values())
            keys, copied[path.parent.name] = keys - found.keys(), len(found)
    return copied


def _replies(path: Path, keys: Collection[str], max_tokens: int) -> Iterator[tuple[int, Record]]:
    for offset, record in read_records(path):
        heartbeat()
        if record.get("key") in keys and (record["retry_above"] or max_tokens) >= max_tokens:
            yield offset, record
