"""How `predict` knows that a row is still the one that it answered."""

from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache

import xxhash

from tiletune.data.dataset import Dataset
from tiletune.data.processing.image_files import content_of
from tiletune.data.processing.processor import REMEMBERED_IMAGES, Processor
from tiletune.data.rows.conversation import BadRow, RowProblem
from tiletune.inference.row_records import as_line, record_of


class RowDigests:
    """By a row's position among `rows`."""

    def __init__(self, dataset: Dataset, rows: Sequence[int], processor: Processor) -> None:
        self._dataset, self._rows, self._processor = dataset, rows, processor
        self._content_of = lru_cache(REMEMBERED_IMAGES)(content_of)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, position: int) -> tuple[str, str]:
        """Of its columns, and of its images' bytes."""
        row = self._rows[position]
        try:
            conversation = self._dataset[row]
        except BadRow:
            return "bad", "bad"
        names = {"images": [image.identity for image in conversation.images]}
        columns = as_line(record_of(conversation, self._dataset.cells(row)) | names)
        contents = []
        with suppress(RowProblem):
            contents = list(map(self._content_of, conversation.images))
        return xxhash.xxh3_64_hexdigest(columns), xxhash.xxh3_64_hexdigest(repr(contents).encode())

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
