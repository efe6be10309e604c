"""The teacher's replies in a run's folder, and the dataset whose answers they are."""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from checkpoint.run_layout import TEACHER_REPLIES
from tiletune.data.batching.sampler import Indices
from tiletune.data.conversation import BadRow, Conversation, Turn
from tiletune.data.dataset import Dataset
from tiletune.errors import UserError
from tiletune.inference.predict.output_file import row_digests
from tiletune.training.objectives.cache_file import Record, read_records, record_at, write_records

# In place of a record's offset: the row has no reply yet, or one that cannot be trained on.
MISSING, UNUSABLE = -1, -2


class DistilledDataset(Dataset):
    """Reads each answer from the teacher's file, so that it too holds an index and no rows."""

    def __init__(self, questions: Dataset, path: Path, offsets: Indices) -> None:
        vars(self).update(vars(questions))
        self._path, self._offsets = path, offsets  # by row id

    def __getitem__(self, index: int) -> Conversation:
        row = super().__getitem__(index)
        if (offset := self._offsets[self.row_id(index)]) < 0:
            return replace(row, is_dropped=True)
        if not (record := record_at(self._path, int(offset))):
            raise BadRow(row.origin, f"{self._path} has changed. Run the same command again")
        context = (turn._replace(supervised=False) for turn in row.prompt().turns)
        answer = Turn("assistant", (record["reply"],), supervised=True)
        return replace(row, turns=(*context, answer), accepted=())

    def answered(self, samples: Indices) -> Indices:
        """Those of `samples` that have a reply to train on."""
        return samples[self._offsets[[self.row_id(index) for index in samples]] >= 0]


def open_replies(
    folder: Path, header: Record, datasets: Mapping[str, Dataset], is_resumed: bool
) -> None:
    """Starts the run's file, with the replies that still hold.

    A new run also takes those of a run beside it, so that a sweep asks its teacher only once.
    """
    path = folder / TEACHER_REPLIES
    if path.exists() and not next(read_records(path), None):
        raise UserError(f"A run would overwrite {path}. Move it, or choose another output_dir.")
    records = _records_under(header, path)
    if not is_resumed:
        for other in sorted(folder.resolve().parent.glob(f"*/{TEACHER_REPLIES}")):
            with suppress(OSError):
                if other.stat().st_uid == os.getuid():
                    records = _records_under(header, other) | records
        # A dataset's fingerprint does not cover its images' bytes.
        records = {
            (name, row): record
            for (name, row), record in records.items()
            if record["digests"] == list(row_digests(datasets[name], record["index"]))
        }
    write_records(path, [header, *records.values()])


def reply_offsets(folder: Path, datasets: Mapping[str, Dataset]) -> dict[str, Indices]:
    """For each dataset, by row id."""
    offsets = {name: np.full(len(rows), MISSING) for name, rows in datasets.items()}
    for offset, record in read_records(folder / TEACHER_REPLIES):
        if "reply" in record:
            is_usable = record["reply"] and not record["cut"]
            offsets[record["dataset"]][record["row_id"]] = offset if is_usable else UNUSABLE
    return offsets


def _records_under(header: Record, path: Path) -> dict[tuple[str, int], Record]:
    lines: Iterable[Record] = (record for _, record in read_records(path))
    if next(iter(lines), None) != header:
        return {}
    return {(record["dataset"], record["row_id"]): record for record in lines}
