"""A model's loss on each row, and the scores of its replies."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any, Literal

from tiletune.config.schema import Config
from tiletune.data.conversation import BadRow, Conversation
from tiletune.data.dataset import Dataset
from tiletune.data.processor import Processor
from tiletune.data.sample import Sample
from tiletune.display import Advance, Display
from tiletune.distributed.collectives import all_gather_objects
from tiletune.distributed.mesh import World
from tiletune.errors import UserError
from tiletune.inference.dataloader import Load, PreparedRow, RowRunner
from tiletune.inference.metrics import reply_limit, score_no_reply, score_reply
from tiletune.inference.request import Reply, Request
from tiletune.models.common.model import Model

Turns = Literal["last", "all"]
_Place = tuple[int, int, tuple[str, ...]]  # a row, a turn and its right answers


@dataclass
class Tally:
    loss: float = 0.0
    tokens: int = 0
    turns_left_out: int = 0
    too_long: int = 0  # prompts, which count as wrong
    answers_past_limit: int = 0  # cut replies whose right answer is longer than the limit too
    replies: dict[tuple[int, int], dict[str, Any]] = field(default_factory=dict)  # by row and turn
    images: dict[int, tuple[int, ...]] = field(default_factory=dict)  # their digests, by row

    @classmethod
    def merged(cls, parts: Sequence["Tally"]) -> "Tally":
        whole = cls()
        for part, (name, total) in product(parts, list(vars(whole).items())):
            if isinstance(total, dict):
                total.update(getattr(part, name))
            else:
                setattr(whole, name, getattr(whole, name) + getattr(part, name))
        whole.replies = dict(sorted(whole.replies.items()))
        return whole

    def add(self, place: _Place, reply: Reply, scores: dict[str, Any]) -> None:
        row, turn, answers = place
        self.replies[row, turn] = reply.fields() | {"answers": [*map(str, answers)]} | scores


def up_to_turn(conversation: Conversation, turn: int) -> Conversation:
    """Earlier turns stay as the row has them, whatever the model replied to them."""
    if turn == answer_turns(conversation)[-1]:
        return conversation
    return replace(conversation, turns=conversation.turns[: turn + 1], accepted=())


@dataclass(frozen=True)
class Scorer:
    """The task of `eval` and of validation, for RowRunner."""

    dataset: Dataset
    processor: Processor
    config: Config
    max_new_tokens: int | None = None  # by default, each reply gets what its answers need
    turns: Turns = "last"
    computes_loss: bool = True

    def score_all(
        self, model: Model, rows: Sequence[int], world: World, display: Display, advance: Advance
    ) -> Tally:
        """Collective."""
        requests = len(rows) if self.turns == "last" else sys.maxsize
        runner = RowRunner.of(self, model, requests, self.config, world, display.say)
        tallies: list[Tally] = []
        for outcomes in runner.run(rows):
            tallies += outcomes.values()
            advance(len(tallies), "scored")
        loss = sum(all_gather_objects(runner.engine.loss)[:: world.tp])
        return Tally.merged([*tallies, Tally(loss)])

    def prepare(self, row: int, load: Load) -> PreparedRow:
        try:
            return self._prepare(row, load)
        except BadRow as error:
            if self.config.data.bad_rows == "skip":
                return PreparedRow([], (Tally(), []))
            raise UserError(f"{error}. Repair it, or set data.bad_rows=skip.") from error

    def finish(self, details: tuple[Tally, list[_Place]], replies: Sequence[Reply]) -> Tally:
        tally, places = details
        for place, reply in zip(places, replies, strict=True):
            tally.add(place, reply, score_reply(reply.text, answers := place[2]))
            if reply.is_cut and not reply.is_looped and self.max_new_tokens:
                tally.answers_past_limit += self.processor.longest(answers) >= self.max_new_tokens
        return tally

    def _prepare(self, row: int, load: Load) -> PreparedRow:
        """The last request carries the whole row, for its loss."""
        requests, places, tally = list[Request](), list[_Place](), Tally()
        conversation = self.dataset[row]
        whole = self.processor.prepare(conversation) if self.computes_loss else None
        turns, scored = answer_turns(conversation), load(whole) if whole else None
        images = scored.images if scored else []
        for turn in turns[-1 if self.turns == "last" else 0 :]:
            asked = up_to_turn(conversation, turn)
            prompt = self.processor.prepare(asked.prompt(), generation_prompt=True)
            if prompt is None:
                no_reply = Reply("", is_cut=False)
                tally.add((row, turn, asked.answers), no_reply, score_no_reply(asked.answers))
                tally.too_long += 1
                continue
            if len(images) < len(prompt.images):  # the whole row was not loaded, or was cut
                images = load(prompt).images
            sample = Sample(prompt.tokens, prompt.supervised, images[: len(prompt.images)])
            limit = self.max_new_tokens or reply_limit(self.processor.longest(asked.answers))
            requests.append(Request((row, turn), sample, limit, conversation=conversation.origin))
            places.append((row, turn, asked.answers))
        tally.turns_left_out = len(turns) - len(requests) - tally.too_long
        tally.images[row] = tuple(image.content or 0 for image in images)
        if requests and scored:
            requests[-1] = replace(requests[-1], scored=scored)
            tally.tokens = sum(scored.supervised[1:])
        return PreparedRow(requests, (tally, places))


def answer_turns(conversation: Conversation) -> list[int]:
    """The last assistant turn, and before it those that answer something and would be trained."""
    turns = conversation.turns
    *earlier, last = (index for index, turn in enumerate(turns) if turn.role == "assistant")
    asked = next(index for index, turn in enumerate(turns) if turn.role == "user")
    return [*(index for index in earlier if turns[index].supervised and index > asked), last]
