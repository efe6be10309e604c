"""Which reader each value of train.objective takes its rows from."""

from tiletune.data.rows.readers.pairs import PairReader
from tiletune.data.rows.readers.shapes import RowReader

READERS = {"sft": RowReader, "dpo": PairReader}
