"""The user's own score: `function(prediction, answers)` gives a number, and higher is better."""

import math
import os
import pkgutil
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import invalidate_caches
from numbers import Real
from typing import Any, Self

from tiletune.config.schema import is_function_name
from tiletune.distributed.collectives import from_rank_zero
from tiletune.distributed.heartbeat import heartbeat
from tiletune.errors import UserError
from tiletune.inference.metrics import MEASURES, mean_scores

MetricFunction = Callable[[str, list[str]], float]


@dataclass(frozen=True)
class CustomMetric:
    name: str  # MODULE:FUNCTION
    function: MetricFunction

    @classmethod
    def load(cls, key: str, name: str) -> Self:
        """Import the function. That runs code, so `name` must come from the user's own command."""
        if not is_function_name(name):
            raise UserError(
                f"{key} is {name!r}. Give MODULE:FUNCTION, such as my_scores:same_total for "
                "my_scores.py. Exact match, ANLS, CER and WER are always reported."
            )
        invalidate_caches()
        try:
            with _importing_from_working_directory():
                function = pkgutil.resolve_name(name)
        except (Exception, SystemExit) as error:
            raise UserError(
                f"{key} is {name}, which cannot be imported: {_describe(error)}. Define that "
                "function in a module in the working directory or on PYTHONPATH."
            ) from error
        if not callable(function):
            raise UserError(f"{key} is {name}, which is not a function. Name one.")
        return cls(name, function)

    def check(self, answers: Sequence[str]) -> None:
        """Collective. Try a right reply and an empty one, so that a fault shows at the start."""
        self.scored([{"prediction": reply, "answers": answers} for reply in (answers[0], "")])

    def scored(self, replies: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
        """Collective. Each reply with its score added. Only rank 0 calls the function."""
        scores = from_rank_zero(
            lambda: [self._call(r["prediction"], r["answers"]) for r in replies]
        )
        return [{**reply, self.name: score} for reply, score in zip(replies, scores, strict=True)]

    def _call(self, prediction: str, answers: Sequence[str]) -> float:
        heartbeat()
        call = f"{self.name}({prediction!r:.200}, {list(answers)!r:.200})"
        remedy = "It must return a finite number for any reply, even an empty or a malformed one."
        try:
            with _importing_from_working_directory():
                score: Any = self.function(str(prediction), list(map(str, answers)))
        except (Exception, SystemExit) as error:
            raise UserError(f"The metric {call} raised {_describe(error)}. {remedy}") from error
        if getattr(score, "shape", None) == ():  # a scalar of numpy or torch
            score = score.item()
        if not isinstance(score, Real) or not math.isfinite(score):
            raise UserError(f"The metric {call} returned {score!r:.60}. {remedy}")
        return float(score)


def overall_scores(
    replies: Sequence[Mapping[str, Any]], metric: CustomMetric | None
) -> dict[str, float]:
    """Collective. The built-in scores of the replies, and the user's. NaN if there is no reply."""
    names = [*MEASURES, metric.name] if metric else list(MEASURES)
    if not replies:
        return dict.fromkeys(names, math.nan)
    means = mean_scores(metric.scored(replies) if metric else replies)
    return {name: means[name] for name in names}


@contextmanager
def _importing_from_working_directory() -> Iterator[None]:
    """Only for the user's code, so that files there cannot hide a library that we import later."""
    sys.path.insert(0, folder := os.getcwd())
    try:
        yield
    finally:
        sys.path.remove(folder)


def _describe(error: BaseException) -> str:
    """The error, with the line of the user's code that led to it."""
    text = f"{type(error).__name__}: {str(error).rstrip('.'):.300}"
    for frame in traceback.extract_tb(error.__traceback__):
        if frame.filename not in (__file__, pkgutil.__file__) and "importlib" not in frame.filename:
            return f"{text} ({frame.filename}, line {frame.lineno})"
    return text
