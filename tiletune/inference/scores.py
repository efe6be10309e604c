"""How close a prediction is to the accepted answers. Letter case and spacing do not count."""

from collections.abc import Iterable

from rapidfuzz.distance import Levenshtein

_ANLS_THRESHOLD = 0.5


def exact_match(prediction: str, answers: Iterable[str]) -> float:
    return float(_plain(prediction) in map(_plain, answers))


def anls(prediction: str, answers: Iterable[str]) -> float:
    """DocVQA's score: 1 less the normalized edit distance, or 0 at a distance above 0.5."""
    distance = min(Levenshtein.normalized_distance(_plain(prediction), _plain(a)) for a in answers)
    return 1 - distance if distance <= _ANLS_THRESHOLD else 0.0


def _plain(text: str) -> str:
    return " ".join(text.lower().split())
