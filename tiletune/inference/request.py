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

    @classmethod
    def of_fields(cls, line: Mapping[str, Any]) -> "Reply":
        is_cut, is_looped = (line.get(mark) is True for mark in ("cut", "looped"))
        return cls(line["prediction"], is_cut, line.get("confidence"), is_looped)

    def fields(self) -> dict[str, Any]:
        """As predictions.jsonl has them."""
        return {
            "prediction": self.text,
            "cut": self.is_cut,
            "looped": self.is_looped,
            "confidence": self.confidence,
        }
