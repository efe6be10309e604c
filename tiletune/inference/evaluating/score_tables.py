"""An evaluation's scores as text, for the terminal and the report alike."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tiletune.errors import count, gflop_text
from tiletune.inference.evaluating.results import Scores


class TextTable(NamedTuple):
    header: list[str]
    rows: list[list[str]]


def score_tables(scores: Sequence[Scores], group_by: str | None) -> list[TextTable]:
    """Overall, by field and by group. The last two put the worst first."""
    overall = [
        {"tile size": str(entry.tile_size), "samples": f"{entry.samples:,}"}
        | {"skipped": f"{entry.skipped:,}", "loss": f"{entry.loss:.4f}", **_figures(vars(entry))}
        | ({"GFLOP per image": gflop_text(entry.gflop_per_image)} if entry.gflop_per_image else {})
        for entry in scores
    ]
    fields, groups = [], []
    for entry in scores:
        size = {"tile size": str(entry.tile_size)} if len(scores) > 1 else {}
        for name, means in _worst_first(entry.fields):
            fields.append({"field": name, **size, **_figures(means)})
        for name, means in _worst_first(entry.groups):
            replies = {"replies": f"{means['replies']:,}"}
            groups.append({f"by {group_by}": name, **size, **replies, **_figures(means)})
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
            f"At {entry.tile_size} px, {entry.too_long:,} of the prompts do not fit, and count as "
            "wrong. Raise data.max_tokens, which the model's context caps."
        )
    if answers_past_limit:
        notices.append(
            f"Warning: {answers_past_limit:,} of the replies were cut at --max-new-tokens, which "
            "their answers are longer than. Leave the flag out."
        )
    if running_on := sum(entry.cut_replies for entry in scores) - answers_past_limit:
        notices.append(
            f"{running_on:,} of the replies ran on past the length of their answers, and were cut. "
            "The model is wordy, repeats itself or has not learned to stop."
        )
    return notices


def _figures(means: Mapping[str, Any]) -> dict[str, str]:
    figures = {"exact match": f"{means['exact_match']:.1%}", "ANLS": f"{means['anls']:.3f}"}
    valid = means.get("json_valid")
    return figures if valid is None else figures | {"valid JSON": f"{valid:.1%}"}


def _worst_first(named: Mapping[str, Any] | None) -> list[tuple[str, Any]]:
    return sorted((named or {}).items(), key=lambda pair: pair[1]["anls"])


def _table(rows: list[dict[str, str]]) -> TextTable:
    header = list(dict.fromkeys(name for row in rows for name in row))
    return TextTable(header, [[row.get(name, "") for name in header] for row in rows])
