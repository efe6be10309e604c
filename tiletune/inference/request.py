"""What the engine is asked, and what it answers."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from tiletune.data.sample import Sample


@dataclass(frozen=True)
class Request:
    key: Any  # the caller's name for it
    prompt: Sample
    max_new_tokens: int
    scored: Sample | None = None  # a sample whose loss the same prefill computes
    conversation: str = ""  # equal for the turns of one conversation, which share a prefill


class Reply(NamedTuple):
    text: str
    is_cut: bool  # it has no stop token
    confidence: float | None = None  # the probability of all the tokens that were generated
    is_looped: bool = False  # it was cut because it repeated itself
    tokens: int = 0
    by_fallback: bool | None = None  # None outside a cascade

    @classmethod
    def of_fields(cls, line: Mapping[str, Any], in_cascade: bool = False) -> "Reply":
        is_cut, is_looped = (line.get(mark) is True for mark in ("cut", "looped"))
        by_fallback = line.get("fallback") if in_cascade else None
        return cls(line["prediction"], is_cut, line.get("confidence"), is_looped, 0, by_fallback)

    @property
    def trust(self) -> float:
        """The confidence, or 0 for a reply that did not end, since a loop is a likely text."""
        return 0.0 if self.is_cut else self.confidence or 0.0

    def reaches(self, min_confidence: float) -> bool:
        return self.trust >= min_confidence

    def fields(self) -> dict[str, Any]:
        """As predictions.jsonl has them."""
        return {
            "prediction": self.text,
            "cut": self.is_cut,
            "looped": self.is_looped,
            "confidence": self.confidence,
            **({} if self.by_fallback is None else {"fallback": self.by_fallback}),
        }
