"""`predict --fallback`: a dearer model answers the rows that the first is not confident of."""

from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from typing import NamedTuple

from checkpoint.hub import once_per_node
from checkpoint.source import Description
from tiletune.builder.defaults import set_inference_defaults, unresized
from tiletune.builder.preflight import preflight
from tiletune.config.schema import Config
from tiletune.data.conversation import BadRow
from tiletune.distributed.mesh import launched_ranks
from tiletune.errors import UserError
from tiletune.inference.predict.output_file import Digests
from tiletune.inference.predict.questions import Answered, Answerer
from tiletune.inference.request import Reply


class Cascade(NamedTuple):
    fallback: str
    min_confidence: float

    @classmethod
    def of(cls, fallback: str | None, min_confidence: float | None) -> "Cascade | None":
        if fallback is None and min_confidence is None:
            return None
        if not fallback or min_confidence is None:
            raise UserError(
                "--fallback and --min-confidence go together. `tiletune compare` on evaluations of "
                "both models shows what each threshold would cost and score."
            )
        if not (isinstance(min_confidence, int | float) and 0 <= min_confidence <= 1):
            raise UserError(f"--min-confidence is {min_confidence!r}. Give a number from 0 to 1.")
        return cls(fallback, min_confidence)

    def run(
        self,
        answer: Callable[[Answerer, list[int]], Iterator[Answered]],
        models: Sequence[Answerer],
        rows: list[int],
        say: Callable[[str], None],
    ) -> Iterator[Answered]:
        """Collective. Yields each row's final outcome. `models` are the first and the fallback."""
        unsure = {}
        for answered in answer(models[0], rows):
            outcomes = _marked(answered, by_fallback=False)
            for row, (reply, _) in answered.items():
                if isinstance(reply, Reply) and not reply.reaches(self.min_confidence):
                    unsure[row] = outcomes.pop(row)
            yield outcomes
        for answered in answer(models[1], sorted(unsure)) if unsure else ():
            outcomes = _marked(answered, by_fallback=True)
            for row, (reply, _) in answered.items():
                if isinstance(reply, BadRow):  # such as a row that is too long on its tiles
                    say(f"Kept the first model's reply, since the fallback cannot answer {reply}")
                    outcomes[row] = unsure[row]
            yield outcomes


def describe_fallback(config: Config, location: str) -> tuple[Config, Description]:
    """Collective. Both models get the same question, so refuse one that was trained on another."""
    own = unresized(config, location)
    described = once_per_node(lambda: preflight(own, *launched_ranks()))
    set_inference_defaults(trained := deepcopy(own), described)
    for name in ("prompt", "system"):
        ours, theirs = getattr(config.data, name), getattr(trained.data, name)
        if ours != theirs and (ours or name == "system"):
            raise UserError(
                f"{location} was trained with data.{name}={theirs!r:.200}, and the first model "
                f"gets {ours!r:.200}. Set data.{name} to what both should get."
            )
    return own, described


def _marked(answered: Answered, by_fallback: bool) -> dict[int, tuple[Reply | BadRow, Digests]]:
    return {
        row: (reply._replace(by_fallback=by_fallback) if isinstance(reply, Reply) else reply, own)
        for row, (reply, own) in answered.items()
    }
