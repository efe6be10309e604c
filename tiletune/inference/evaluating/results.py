"""The scores of an evaluation, and its files."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import xxhash

from checkpoint.storage.durable import write_whole
from tiletune.errors import UserError
from tiletune.inference.predicting.prediction_file import JOURNAL
from tiletune.inference.row_records import PREDICTIONS, Record, as_line

SCORES, REPORT = "scores.json", "report.html"
_DIGESTS = ".predictions.digests"  # of each predictions.jsonl that was written here
_STARTS = {
    PREDICTIONS: b'{"tile_size": ',
    SCORES: b'[\n  {\n    "tile_size": ',
    REPORT: b"<!doctype html>\n<!-- Written by tiletune eval -->",
}


@dataclass(frozen=True)
class Scores:
    """At one tile size. docs/evaluation.md defines each."""

    tile_size: int
    samples: int
    skipped: int
    loss: float
    exact_match: float
    anls: float
    replies: int
    turns_left_out: int
    cut_replies: int
    too_long: int
    trained_on: int | None
    gflop_per_image: float | None
    settings: dict[str, Any]
    json_valid: float | None = None
    fields: dict[str, dict[str, float]] | None = None
    groups: dict[str, dict[str, Any]] | None = None

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value is not None}


def claim_output(folder: Path) -> None:
    """Fail now if the results could not be written, or would replace another program's."""
    folder.mkdir(parents=True, exist_ok=True)
    TemporaryFile(dir=folder).close()
    _refuse_edits(folder)
    for name, start in _STARTS.items():
        if (folder / name).exists():
            with (folder / name).open("rb") as file:
                if file.read(len(start)) != start or (folder / JOURNAL).exists():
                    raise UserError(
                        f"eval would replace {folder / name}, which it did not write. "
                        "Choose another output_dir."
                    )


def _refuse_edits(folder: Path) -> None:
    path, digests = folder / PREDICTIONS, folder / _DIGESTS
    is_known = path.exists() and digests.exists()
    if is_known and xxhash.xxh3_64_hexdigest(path.read_bytes()) not in digests.read_text():
        raise UserError(f"eval would replace {path}, which was edited. Choose another output_dir.")


def write_results(
    folder: Path, predictions: Sequence[Record], scores: Sequence[Scores], report: str
) -> None:
    lines = b"".join(map(as_line, predictions))
    with (folder / _DIGESTS).open("a") as file:
        file.write(f"\n{xxhash.xxh3_64_hexdigest(lines)}")
    write_whole(folder / PREDICTIONS, lines.decode())
    write_whole(folder / SCORES, json.dumps([entry.to_json() for entry in scores], indent=2))
    write_whole(folder / REPORT, report)
