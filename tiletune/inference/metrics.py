"""Exact match and ANLS of a prediction. docs/evaluation.md defines both.

It is the VQA benchmarks' rule, but for signs, numbers and formulas: there, -1,5 would equal 15.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple, NoReturn

from rapidfuzz.distance import Levenshtein

_NUMBERS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
_DIGITS = {word: str(number) for number, word in enumerate(_NUMBERS)}
_PUNCTUATION = ".,;:!?\"'`()[]{}«»“”„‘’¿¡…。、，；：！？（）「」"  # noqa: RUF001
# Scripts that put no space between words are taken by character.
_WORD = re.compile(r"[^\W\u0e00-\u0eff\u3040-\u9fff]+(?:['\u2019][^\W\d]+)?|\S")
_ARTICLE = re.compile(r"\W*(an?|the)\s+[^\W\d]{2}", re.IGNORECASE)
# As in 12.50, .5, a.png, (500) and 5".
_MEANINGFUL = re.compile(
    r"""\d\s*([.,:;])(?=\s*\d)|(?<!\.)(\.)(?=\w)|([(\[])(?=\d)|(?<=\d)([)\]'"])"""
)
_FORMULA_OR_CODE = re.compile(r"[\\=@+*^_<>|]")
_HYPHEN = re.compile(r"(?<=[^\W\d])-(?=[^\W\d])")
MEASURES = ("exact_match", "anls")
_ANLS_THRESHOLD = 0.5
_LEAST_NEW_TOKENS = 64

_Place = tuple[str | int, ...]  # of a value within a JSON object


class Word(NamedTuple):
    text: str  # normalized
    start: int
    stop: int


def words_of(text: str) -> list[Word]:
    """Those that count."""
    kept = {found.start(found.lastindex or 0) for found in _MEANINGFUL.finditer(text)}
    dropped = {found.start() for found in _HYPHEN.finditer(text)}
    if article := _ARTICLE.match(text):
        dropped.add(article.start(1))
    found = [
        Word(re.sub("(?<=.)['\u2019]", "", word[0].lower()), *word.span())
        for word in _WORD.finditer(text)
    ]
    if _FORMULA_OR_CODE.search(text):
        return found[:-1] if text.rstrip().endswith(".") else found
    counting = [
        word._replace(text=_DIGITS.get(word.text, word.text))
        for word in found
        if word.start not in dropped and (word.text not in _PUNCTUATION or word.start in kept)
    ]
    return counting or found  # an answer may be nothing but punctuation


def normalized(text: str) -> list[str]:
    return [word.text for word in words_of(text)]


def reply_limit(answer_tokens: int) -> int:
    """At twice the answer's length, a reply is too far from it to score."""
    return max(2 * (answer_tokens + 1), _LEAST_NEW_TOKENS)


def exact_match(prediction: str, answers: Iterable[str]) -> float:
    return float(normalized(prediction) in map(normalized, answers))


def anls(prediction: str, answers: Iterable[str]) -> float:
    """DocVQA's score: 1 less the normalized edit distance, or 0 at a distance above 0.5."""
    distance = min(Levenshtein.normalized_distance(_plain(prediction), _plain(a)) for a in answers)
    return 1 - distance if distance <= _ANLS_THRESHOLD else 0.0


def score_reply(prediction: str, answers: Sequence[str]) -> dict[str, Any]:
    """Against the closest answer. A JSON object counts by its values, since its keys are free."""
    found = _values_of(prediction)
    scores = (
        _as_text(prediction, answer) if wanted is None else _by_field(found, wanted)
        for answer, wanted in zip(answers, map(_values_of, answers), strict=True)
    )
    return max(scores, key=lambda score: [score[measure] for measure in MEASURES])


def score_no_reply(answers: Sequence[str]) -> dict[str, Any]:
    """For a row whose prompt is too long. It is wrong, whatever its answers."""
    return score_reply("", answers) | dict.fromkeys(MEASURES, 0.0)


def mean_scores(replies: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """A field's mean is over the answers that have it."""
    means: dict[str, Any] = _means(replies)
    if objects := [reply for reply in replies if "json_valid" in reply]:
        means["json_valid"] = fmean(reply["json_valid"] for reply in objects)
        means["fields"] = _means_by_name(pair for r in objects for pair in r["fields"].items())
    return means


def _as_text(prediction: str, answer: str) -> dict[str, Any]:
    return {"exact_match": exact_match(prediction, [answer]), "anls": anls(prediction, [answer])}


def _by_field(found: dict[_Place, str] | None, wanted: dict[_Place, str]) -> dict[str, Any]:
    """A value that is missing, or that the answer lacks, scores 0."""
    given, wrong = found or {}, dict.fromkeys(MEASURES, 0.0)
    values = [
        (_field(at), _as_text(given[at], wanted[at]) if at in given and at in wanted else wrong)
        for at in wanted | given
    ]
    fields = _means_by_name(values)
    return {
        "exact_match": float(all(score["exact_match"] for _, score in values)),
        "anls": fmean(score["anls"] for _, score in values),
        "json_valid": found is not None,
        "fields": {
            name: {**fields[name], "exact_match": float(fields[name]["exact_match"] == 1)}
            for name in map(_field, wanted)
        },
    }


def _means(scores: Sequence[Mapping[str, Any]]) -> dict[str, float]:
    return {measure: fmean(score[measure] for score in scores) for measure in MEASURES}


def _means_by_name(named: Iterable[tuple[str, Mapping[str, Any]]]) -> dict[str, dict[str, float]]:
    scores = defaultdict(list)
    for name, score in named:
        scores[name].append(score)
    return {name: _means(own) for name, own in scores.items()}


def _values_of(text: str) -> dict[_Place, str] | None:
    """None unless all of the text is one JSON object. Numbers stay as they were typed."""

    def refuse(constant: str) -> NoReturn:
        raise ValueError(f"JSON has no {constant}")

    try:
        content = json.loads(text, parse_int=str, parse_float=str, parse_constant=refuse)
        return dict(_leaves(content, ())) if isinstance(content, dict) else None
    except (ValueError, RecursionError):
        return None


def _leaves(value: Any, place: _Place) -> Iterator[tuple[_Place, str]]:
    if value and isinstance(value, dict | list):
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(child, (*place, key))
    else:
        yield place, value if isinstance(value, str) else json.dumps(value)


def _field(place: _Place) -> str:
    """Such as shop.name, or items[].price for that of every item."""
    return "".join("[]" if isinstance(key, int) else f".{key}" for key in place)[1:] or "{}"


def _plain(text: str) -> str:
    return " ".join(text.lower().split())
