"""An evaluation's scores, as files and as the tables that the terminal and the report show."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, NamedTuple

import xxhash

from checkpoint.spec import Resolution
from checkpoint.storage.durable import write_whole
from tiletune.errors import UserError, count, gflop_text
from tiletune.inference.metrics import measures_among
from tiletune.inference.predict.output_file import JOURNAL
from tiletune.inference.records import PREDICTIONS, Record, as_line

SCORES, REPORT = "scores.json", "report.html"
OVERRIDDEN = "overridden"  # among the settings: the image keys that differ from the checkpoint's
_DIGESTS = ".predictions.digests"  # of each predictions.jsonl that was written here
# How each file begins if eval wrote it.
_STARTS = {
    PREDICTIONS: b'{"tile_size": ',
    SCORES: b'[\n  {\n    "tile_size": ',
    REPORT: b"<!doctype html>\n<!-- Written by tiletune eval -->",
}


@dataclass(frozen=True)
class Scores:
    """The scores at one resolution. docs/evaluation.md defines each."""

    # For replies that were made elsewhere, both are None, and so is the loss.
    tile_size: int | None
    max_pixels: int | None
    samples: int
    skipped: int
    loss: float | None
    exact_match: float
    anls: float
    cer: float
    wer: float
    custom: dict[str, float]  # the score of the user's function, by its name
    replies: int
    turns_left_out: int
    cut_replies: int
    looped_replies: int  # these are among the cut replies
    too_long: int
    trained_on: int | None
    gflop_per_image: float | None
    settings: dict[str, Any]
    json_valid: float | None = None
    fields: dict[str, dict[str, float]] | None = None
    groups: dict[str, dict[str, Any]] | None = None

    @property
    def resolution(self) -> Resolution:
        return Resolution(self.tile_size, self.max_pixels)

    def to_json(self) -> dict[str, Any]:
        known = {name: value for name, value in asdict(self).items() if value is not None}
        custom = known.pop("custom")
        return {"tile_size": self.tile_size, **known, **custom}


def claim_output(folder: Path) -> None:
    """Fail now if the results could not be written, or would replace files of another tool."""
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


def is_unedited(folder: Path) -> bool:
    """Whether the folder has a predictions.jsonl that is as eval wrote it."""
    path, digests = folder / PREDICTIONS, folder / _DIGESTS
    is_known = path.exists() and digests.exists()
    return is_known and xxhash.xxh3_64_hexdigest(path.read_bytes()) in digests.read_text()


def _refuse_edits(folder: Path) -> None:
    if (
        (path := folder / PREDICTIONS).exists()
        and (folder / _DIGESTS).exists()
        and not is_unedited(folder)
    ):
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


class TextTable(NamedTuple):
    header: list[str]
    rows: list[list[str]]


def score_tables(scores: Sequence[Scores], group_by: str | None) -> list[TextTable]:
    """The overall scores, then those by field and by group, which list the worst first."""
    overall = []
    for entry in scores:
        row = _resolution_cell(entry)
        row |= {"samples": f"{entry.samples:,}", "skipped": f"{entry.skipped:,}"}
        if entry.loss is not None:
            row["loss"] = f"{entry.loss:.4f}"
        row |= score_texts(vars(entry) | entry.custom)
        if entry.gflop_per_image:
            row["GFLOP per image"] = gflop_text(entry.gflop_per_image)
        overall.append(row)
    fields, groups = [], []
    for entry in scores:
        size = _resolution_cell(entry) if len(scores) > 1 else {}
        for name, means in _worst_first(entry.fields):
            fields.append({"field": name, **size, **score_texts(means)})
        for name, means in _worst_first(entry.groups):
            replies = {"replies": f"{means['replies']:,}"}
            groups.append({f"by {group_by}": name, **size, **replies, **score_texts(means)})
    return [_table(rows) for rows in (overall, fields, groups) if rows]


def score_notices(scores: Sequence[Scores], answers_past_limit: int) -> list[str]:
    notices, last = [], scores[-1]
    if last.trained_on:
        notices.append(
            f"Warning: the run trained on {last.trained_on:,} of these {last.samples:,} samples, "
            "or on their images, so the scores flatter it. Score it on data that was held out."
        )
    if left_out := last.turns_left_out:
        notices.append(
            f"Left out {count(left_out, 'earlier assistant turn')}. --turns all scores every turn."
        )
    for entry in (entry for entry in scores if entry.too_long):
        notices.append(
            f"At {entry.resolution}, {entry.too_long:,} of the prompts do not fit, and count as "
            "wrong. Raise data.max_tokens, which the model's context caps, or lower the resolution."
        )
    if answers_past_limit:
        notices.append(
            f"Warning: {answers_past_limit:,} of the replies were cut at --max-new-tokens, which "
            "their answers are longer than. Leave the flag out."
        )
    if looped := sum(entry.looped_replies for entry in scores):
        notices.append(f"{looped:,} of the replies fell into a loop, and were stopped.")
    if (cut := sum(entry.cut_replies for entry in scores) - answers_past_limit - looped) > 0:
        notices.append(
            f"{cut:,} of the replies ran on past the length of their answers, and were cut. "
            "The model is wordy, repeats itself or has not learned to stop."
            if last.resolution.value
            else f"{cut:,} of the replies were cut before their end. Raise their token limit."
        )
    return notices


def score_texts(means: Mapping[str, Any]) -> dict[str, str]:
    """Each score as text, by its title."""
    styles = measures_among(means)
    texts = {title: style.format(means[name]) for name, (title, style) in styles.items()}
    valid = means.get("json_valid")
    return texts if valid is None else texts | {"valid JSON": f"{valid:.1%}"}


def _resolution_cell(entry: Scores) -> dict[str, str]:
    size = entry.resolution
    return {size.title: str(size.value)} if size.value else {}


def _worst_first(named: Mapping[str, Any] | None) -> list[tuple[str, Any]]:
    return sorted((named or {}).items(), key=lambda pair: pair[1]["anls"])


def _table(rows: list[dict[str, str]]) -> TextTable:
    header = list(dict.fromkeys(name for row in rows for name in row))
    return TextTable(header, [[row.get(name, "") for name in header] for row in rows])
