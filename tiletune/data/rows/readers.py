"""Which reader each value of train.objective takes its rows from."""

from tiletune.data.rows.pairs import PairReader
from tiletune.data.rows.shapes import RowReader

READERS = {"sft": RowReader, "dpo": PairReader}
