"""The files of an evaluation."""

import json
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from checkpoint.storage.durable import write_whole
from tiletune.errors import UserError

PREDICTIONS, SCORES = "predictions.jsonl", "scores.json"
_STARTS = {PREDICTIONS: b'{"tile_size": ', SCORES: b'[\n  {\n    "tile_size": '}


def claim_output(folder: Path) -> None:
    """Fail now if the results could not be written, or would replace another program's."""
    folder.mkdir(parents=True, exist_ok=True)
    TemporaryFile(dir=folder).close()
    for name, start in _STARTS.items():
        if (folder / name).exists():
            with (folder / name).open("rb") as file:
                if file.read(len(start)) != start:
                    raise UserError(
                        f"eval would replace {folder / name}, which it did not write. "
                        "Choose another output_dir."
                    )


def write_results(
    folder: Path, predictions: Sequence[dict[str, Any]], scores: Sequence[dict[str, Any]]
) -> None:
    lines = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in predictions)
    write_whole(folder / PREDICTIONS, lines)
    write_whole(folder / SCORES, json.dumps(scores, indent=2))
