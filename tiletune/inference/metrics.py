"""Exact match, ANLS, CER and WER of a reply. docs/evaluation.md defines them.

Exact match normalizes text as the VQA benchmarks do, except that it keeps signs and punctuation in
numbers and formulas. By their rule, -1,5 would equal 15.
"""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any, NoReturn

from rapidfuzz.distance import Levenshtein

_NUMBERS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
_DIGITS = {word: str(number) for number, word in enumerate(_NUMBERS)}
_PUNCTUATION = ".,;:!?\"'`()[]{}«»“”„‘’¿¡…。、，；：！？（）「」"  # noqa: RUF001
# Scripts that put no space between words are split into characters.
_WORD = re.compile(r"[^\W\u0e00-\u0eff\u3040-\u9fff]+(?:['\u2019][^\W\d]+)?|\S")
_ARTICLE = re.compile(r"\W*(an?|the)\s+[^\W\d]{2}", re.IGNORECASE)
# Punctuation that changes the meaning, as in 12.50, .5, a.png, (500) and 5".
_MEANINGFUL = re.compile(
    r"""\d\s*([.,:;])(?=\s*\d)|(?<!\.)(\.)(?=\w)|([(\[])(?=\d)|(?<=\d)([)\]'"])"""
)
_FORMULA_OR_CODE = re.compile(r"[\\=@+*^_<>|]")
_HYPHEN = re.compile(r"(?<=[^\W\d])-(?=[^\W\d])")
_ANLS_THRESHOLD = 0.5
_LEAST_NEW_TOKENS = 64

# The title and the number format of each built-in score.
MEASURES = {
    "exact_match": ("exact match", "{:.1%}"),
    "anls": ("ANLS", "{:.3f}"),
    "cer": ("CER", "{:.2%}"),
    "wer": ("WER", "{:.2%}"),
}
LOWER_IS_BETTER = ("loss", "cer", "wer")
_SIMILARITIES = ("exact_match", "anls")
# How each error rate splits a text: into characters, or into words.
_UNITS: dict[str, Callable[[str], Sequence[str]]] = {"cer": str.strip, "wer": str.split}

_Place = tuple[str | int, ...]  # the path to a value within a JSON object


def is_custom(metric: str) -> bool:
    """Whether this score is the user's own function, which is named MODULE:FUNCTION."""
    return ":" in metric


def measures_among(names: Collection[str]) -> dict[str, tuple[str, str]]:
    """The title and number format of each name that is a score of replies, built-in ones first."""
    built_in = {name: style for name, style in MEASURES.items() if name in names}
    return built_in | {name: (name, "{:.4f}") for name in names if is_custom(name)}


def normalized(text: str) -> list[str]:
    """The words and symbols that exact match compares."""
    kept = {found.start(found.lastindex or 0) for found in _MEANINGFUL.finditer(text)}
    dropped = {found.start() for found in _HYPHEN.finditer(text)}
    if article := _ARTICLE.match(text):
        dropped.add(article.start(1))
    by_start = {
        word.start(): re.sub("(?<=.)['\u2019]", "", word[0].lower())
        for word in _WORD.finditer(text)
    }
    words = list(by_start.values())
    if _FORMULA_OR_CODE.search(text):
        return words[:-1] if text.rstrip().endswith(".") else words
    significant = [
        _DIGITS.get(word, word)
        for start, word in by_start.items()
        if start not in dropped and (word not in _PUNCTUATION or start in kept)
    ]
    return significant or words  # an answer may be nothing but punctuation


def reply_limit(answer_tokens: int) -> int:
    """The default token limit. A reply over twice its answer's length has an ANLS of 0 anyway."""
    return max(2 * (answer_tokens + 1), _LEAST_NEW_TOKENS)


def exact_match(prediction: str, answers: Iterable[str]) -> float:
    return float(normalized(prediction) in map(normalized, answers))


def anls(prediction: str, answers: Iterable[str]) -> float:
    """DocVQA's score: 1 less the normalized edit distance, or 0 at a distance above 0.5."""
    distance = min(Levenshtein.normalized_distance(_plain(prediction), _plain(a)) for a in answers)
    return 1 - distance if distance <= _ANLS_THRESHOLD else 0.0


def score_reply(prediction: str, answers: Sequence[str]) -> dict[str, Any]:
    """The reply, its answers, and each score against the answer that is closest by that score."""
    edits = {rate: _closest_edits(prediction, answers, split) for rate, split in _UNITS.items()}
    return {
        "prediction": prediction,
        "answers": list(map(str, answers)),
        **_similarity(prediction, answers),
        **{rate: error_rate(*counts) for rate, counts in edits.items()},
        "edits": edits,
    }


def score_no_reply(answers: Sequence[str]) -> dict[str, Any]:
    """For a prompt that is too long. It scores as an empty reply, and never matches an answer."""
    return score_reply("", answers) | dict.fromkeys(_SIMILARITIES, 0.0)


def mean_scores(replies: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Means over the replies, except for CER and WER, which are corpus-level.

    A JSON field's mean covers only the answers that have that field.
    """
    means: dict[str, Any] = _means(replies)
    for rate in _UNITS:
        edits, lengths = zip(*(reply["edits"][rate] for reply in replies), strict=True)
        means[rate] = error_rate(sum(edits), sum(lengths))
    means |= {name: fmean(r[name] for r in replies) for name in filter(is_custom, replies[0])}
    if objects := [reply for reply in replies if "json_valid" in reply]:
        means["json_valid"] = fmean(reply["json_valid"] for reply in objects)
        means["fields"] = _means_by_name(pair for r in objects for pair in r["fields"].items())
    return means


def error_rate(edits: int, reference_length: int) -> float:
    """An empty reference counts as one unit long, as in jiwer."""
    return edits / max(reference_length, 1)


def _closest_edits(
    prediction: str, answers: Sequence[str], split: Callable[[str], Sequence[str]]
) -> tuple[int, int]:
    """The edit distance to the answer with the lowest error rate, and that answer's length."""
    units = split(prediction)
    counts = [(Levenshtein.distance(units, answer), len(answer)) for answer in map(split, answers)]
    return min(counts, key=lambda pair: error_rate(*pair))


def _similarity(prediction: str, answers: Sequence[str]) -> dict[str, Any]:
    """Exact match and ANLS. A JSON object is compared by its values, so its keys earn no credit."""
    found = _values_of(prediction)
    scores = (
        _as_text(prediction, answer) if wanted is None else _by_field(found, wanted)
        for answer, wanted in zip(answers, map(_values_of, answers), strict=True)
    )
    return max(scores, key=lambda score: [score[measure] for measure in _SIMILARITIES])


def _as_text(prediction: str, answer: str) -> dict[str, Any]:
    return {"exact_match": exact_match(prediction, [answer]), "anls": anls(prediction, [answer])}


def _by_field(found: dict[_Place, str] | None, wanted: dict[_Place, str]) -> dict[str, Any]:
    """A missing or extra value scores 0."""
    given, wrong = found or {}, dict.fromkeys(_SIMILARITIES, 0.0)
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
    return {measure: fmean(score[measure] for score in scores) for measure in _SIMILARITIES}


def _means_by_name(named: Iterable[tuple[str, Mapping[str, Any]]]) -> dict[str, dict[str, float]]:
    scores = defaultdict(list)
    for name, score in named:
        scores[name].append(score)
    return {name: _means(own) for name, own in scores.items()}


def _values_of(text: str) -> dict[_Place, str] | None:
    """A JSON object's values by path, with numbers as they were typed. None for any other text."""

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
    """A field's name, such as shop.name. All items of a list share one, such as items[].price."""
    return "".join("[]" if isinstance(key, int) else f".{key}" for key in place)[1:] or "{}"


def _plain(text: str) -> str:
    return " ".join(text.lower().split())
