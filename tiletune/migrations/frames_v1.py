"""Runs and predictions of format version 1 go on with a DataFrame's values as Python has them."""

from pathlib import Path
from typing import Any

from tiletune.inference.predict.output_file import JOURNAL
from tiletune.migrations.predictions_v1 import is_version_1
from tiletune.migrations.run_v1 import read_record


def with_stored_values(rows: Any, output: Path) -> Any:
    """Release 002c9a1 wrote a missing date as NaT, and an integer beside a gap as 3.0."""
    is_old = (read_record(output) or {}).get("rules_version") == 1 or is_version_1(output / JOURNAL)
    return rows.to_dict("records") if is_old and hasattr(rows, "itertuples") else rows
