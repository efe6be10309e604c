"""What `predict --fallback` would cost and score at each threshold, from two evaluations."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tiletune.display import Display
from tiletune.errors import gflop_text
from tiletune.inference.evaluate.confidence import short_threshold
from tiletune.inference.evaluate.results import score_texts
from tiletune.inference.metrics import mean_scores
from tiletune.inference.records import Record
from tiletune.inference.request import Reply
from tiletune.tools.compare.entries import COST_KEY, Entry

_THRESHOLDS = (0.0, 0.5, 0.8, 0.9, 0.95, 0.99)


class Point(NamedTuple):
    threshold: float
    share_sent: float
    cost: float
    scores: dict[str, float]


def show_cascades(entries: Sequence[Entry], display: Display) -> None:
    for first, fallback in _pairs(entries):
        others = {(reply["row"], reply["turn"]): reply for reply in fallback.replies()}
        own_replies = (((reply["row"], reply["turn"]), reply) for reply in first.replies())
        if not (pairs := [(reply, others[at]) for at, reply in own_replies if at in others]):
            continue
        matching = matching_threshold(pairs)
        thresholds = sorted({*_THRESHOLDS, *([] if matching is None else [matching])})
        rows = []
        for point in (at_threshold(first, fallback, pairs, threshold) for threshold in thresholds):
            cost = f"{gflop_text(point.cost)} ({point.cost / fallback.figures[COST_KEY]:.0%})"
            mark = " *" if point.threshold == matching else ""
            own = {
                "--min-confidence": f"{point.threshold}{mark}",
                "sent on": f"{point.share_sent:.0%}",
            }
            rows.append(own | score_texts(point.scores) | {"GFLOP per image": cost})
        display.say(f"\nA cascade of {first.title}, with {fallback.title} as --fallback:")
        display.table(list(rows[0]), [list(row.values()) for row in rows])
        if matching is not None:
            display.say("* The lowest threshold with as many exact matches as the fallback alone.")
        if fallback.overridden:
            display.say(
                f"Warning: {fallback.title} was evaluated with another {fallback.overridden}, and "
                "--fallback runs a model as it is stored. For these figures, first save it that "
                "way, with `tiletune convert` or `tiletune train train.steps=0`."
            )


def at_threshold(
    first: Entry, fallback: Entry, pairs: Sequence[tuple[Record, Record]], threshold: float
) -> Point:
    """Every row costs the first model's pass, and a row that is sent on the fallback's too."""
    sent = [not Reply.of_fields(own).reaches(threshold) for own, _ in pairs]
    means = mean_scores(
        [_built_in(pair[is_sent]) for pair, is_sent in zip(pairs, sent, strict=True)]
    )
    share = sum(sent) / len(pairs)
    cost = first.figures[COST_KEY] + share * fallback.figures[COST_KEY]
    return Point(threshold, share, cost, means)


def matching_threshold(pairs: Sequence[tuple[Record, Record]]) -> float | None:
    """The lowest at which the cascade is right as often as the fallback. None if there is none."""
    ranked = sorted(pairs, key=lambda pair: Reply.of_fields(pair[0]).trust)
    lead, below = sum(own["exact_match"] - other["exact_match"] for own, other in pairs), -1.0
    for own, other in ranked:  # each in turn as the least confident reply that is kept
        trust = Reply.of_fields(own).trust
        if lead >= 0 and trust > below:
            return 0.0 if below < 0 else short_threshold(trust, below)
        lead, below = lead + other["exact_match"] - own["exact_match"], trust
    return None


def _built_in(reply: Record) -> Record:
    """Without a user's own score, which only one of the evaluations may have."""
    return {key: reply[key] for key in ("exact_match", "anls", "edits")}


def _pairs(entries: Sequence[Entry]) -> Iterator[tuple[Entry, Entry]]:
    """Each evaluation, with the best dearer one of the same rows if that scores higher."""
    usable = [e for e in entries if e.predictions and e.figures.keys() >= {COST_KEY, "cer"}]

    def merit(entry: Entry) -> tuple[float, float]:
        return entry.figures["exact_match"], entry.figures["anls"]

    for first in usable:
        cost = first.figures[COST_KEY]
        same_rows = (e for e in usable if e.scored_on == first.scored_on)
        best = max((e for e in same_rows if e.figures[COST_KEY] > cost), key=merit, default=None)
        if best and merit(best) > merit(first):
            yield first, best
