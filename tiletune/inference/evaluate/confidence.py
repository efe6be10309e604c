"""Accuracy against the share of replies that a confidence threshold keeps."""

from collections.abc import Sequence
from decimal import ROUND_FLOOR, Decimal
from itertools import count
from typing import Any

from tiletune.inference.metrics import error_rate
from tiletune.inference.records import Record

_MOST_POINTS = 200


def confidence_curve(replies: Sequence[Record]) -> list[dict[str, Any]]:
    """The scores of the replies whose confidence reaches a threshold, from the highest threshold.

    No threshold keeps a reply that has no confidence.
    """
    ranked = [reply for reply in replies if reply.get("confidence") is not None]
    ranked.sort(key=lambda reply: -reply["confidence"])
    points: list[dict[str, Any]] = []
    right = edits = characters = due = 0
    for kept, reply in enumerate(ranked, start=1):
        right += reply["exact_match"]
        edits += reply["edits"]["cer"][0]
        characters += reply["edits"]["cer"][1]
        below = ranked[kept]["confidence"] if kept < len(ranked) else -1
        if below < reply["confidence"] and kept >= min(due, len(ranked)):
            threshold = short_threshold(reply["confidence"], below)
            scores = {"exact": right / kept, "cer": error_rate(edits, characters)}
            points.append({"threshold": threshold, "kept": kept, **scores})
            due = kept + -(-len(ranked) // _MOST_POINTS)
    return points


def short_threshold(lowest_kept: float, highest_dropped: float) -> float:
    """A short decimal between the two, so that a user who types it keeps the same replies."""
    exact = Decimal(str(lowest_kept))
    rounded = (exact.scaleb(n).to_integral_value(ROUND_FLOOR).scaleb(-n) for n in count(2))
    return next(value for value in map(float, rounded) if value > highest_dropped)
