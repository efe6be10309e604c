"""The words by which exact match compares two texts. docs/evaluation.md states the rule.

It is the VQA benchmarks' rule, but for signs, numbers and formulas: there, -1,5 would equal 15.
"""

import re
from typing import NamedTuple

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
