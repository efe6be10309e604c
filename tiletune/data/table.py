"""What every container offers: rows by position."""

from collections.abc import Iterator
from typing import Any, Protocol

from tiletune.data.conversation import RowProblem


class Table(Protocol):
    def __len__(self) -> int: ...

    def number(self, index: int) -> int:
        """What a person calls this row: its line in a text file, or else its place from 1."""

    def rows(self, start: int, stop: int) -> Iterator[Any | RowProblem]:
        """Each row as plain Python values, or the reason why it cannot be read."""
