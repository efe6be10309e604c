"""Reads one column of a dataset as text, to group rows by it."""

from collections.abc import Sequence

from tiletune.data.conversation import RowProblem
from tiletune.data.dataset import Dataset
from tiletune.data.formats.cells import Number, as_json, is_empty
from tiletune.distributed.collectives import on_every_rank, rank_and_size
from tiletune.errors import UserError


def column_values(dataset: Dataset, rows: Sequence[int], column: str, key: str) -> dict[int, str]:
    """Collective. The value of each row that has one. `key` names the setting in errors."""
    rank, ranks = rank_and_size()

    def read_own_rows() -> dict[int, str]:
        values = {}
        for row in rows[rank::ranks]:
            cells = dataset.cells(row)
            cell = cells.get(column) if isinstance(cells, dict) else None
            if isinstance(cell, float | Number):  # pandas writes 7 as 7.0 in a column with a gap
                cell = str(cell).removesuffix(".0") if not is_empty(cell) else None
            try:
                if not is_empty(cell):
                    values[row] = (cell if isinstance(cell, str) else as_json(cell)).strip()
            except RowProblem:
                raise UserError(
                    f"{key} is {column}, and that column of {dataset[row].origin} holds no text. "
                    "Name a column of text or numbers."
                ) from None
        return values

    values = {row: value for part in on_every_rank(read_own_rows) for row, value in part.items()}
    if not values:
        first = dataset[rows[0]]
        raise UserError(
            f"{key} is {column}, but from {first.origin} on, no row has it. "
            f"Use one of: {', '.join(dict.fromkeys(first.columns)):.400}."
        )
    return values
