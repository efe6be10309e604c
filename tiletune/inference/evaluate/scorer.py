"""A model's loss on each row, and the scores of its replies. One data rank takes a row."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any, Literal

from tiletune.config.schema import Config
from tiletune.data.batching.shared_images import linked_by_images, split_over_ranks
from tiletune.data.conversation import BadRow, Conversation
from tiletune.data.dataset import Dataset
from tiletune.data.processor import Prepared, Processor
from tiletune.data.sample import Sample
from tiletune.display import Display
from tiletune.distributed.collectives import all_gather_objects
from tiletune.distributed.mesh import World
from tiletune.errors import UserError
from tiletune.inference.engine import Engine, Reply, Request, slots_for
from tiletune.inference.metrics import reply_limit, score_no_reply, score_reply
from tiletune.models.common.model import Model

Turns = Literal["last", "all"]
_Place = tuple[int, int, tuple[str, ...]]  # a row, a turn and its right answers


@dataclass
class Tally:
    loss: float = 0.0
    tokens: int = 0
    turns_left_out: int = 0
    too_long: int = 0  # prompts, which count as wrong
    answers_past_limit: int = 0  # of the cut replies, those whose answer would not have fitted
    replies: dict[tuple[int, int], dict[str, Any]] = field(default_factory=dict)  # by row and turn
    images: dict[int, tuple[int, ...]] = field(default_factory=dict)  # their contents, by row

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
        texts = {"prediction": reply.text, "cut": reply.is_cut, "answers": [*map(str, answers)]}
        self.replies[row, turn] = texts | scores


def up_to_turn(conversation: Conversation, turn: int) -> Conversation:
    """Earlier turns stay as the row has them, whatever the model replied to them."""
    if turn == _answer_turns(conversation)[-1]:
        return conversation
    return replace(conversation, turns=conversation.turns[: turn + 1], accepted=())


@dataclass(frozen=True)
class Scorer:
    model: Model
    processor: Processor
    config: Config
    max_new_tokens: int | None  # by default, each reply gets what its answers need
    turns: Turns

    def score_all(
        self, dataset: Dataset, rows: Sequence[int], world: World, display: Display
    ) -> Tally:
        """Collective."""
        own = split_over_ranks(linked_by_images(dataset, rows), world.data_size)[world.data_rank]
        longest = self.max_new_tokens or reply_limit(0)  # data.max_tokens covers most answers
        slots = slots_for(self.config, self.model, world.device, longest)
        engine = Engine(self.model, self.processor, slots)
        tally, load = Tally(), self.processor.loader()
        requests = (request for row in own for request in self._requests(dataset, row, load, tally))
        title, answered = f"tile size {self.model.spec.vision.tile_size}", set()
        with display.bar(title, len(rows), transient=True) as advance:
            for place, reply in engine.replies(requests):
                row, _, answers = place
                tally.add(place, reply, score_reply(reply.text, answers))
                if reply.is_cut and self.max_new_tokens:
                    needed = self.processor.longest(answers) + 1
                    tally.answers_past_limit += needed > self.max_new_tokens
                answered.add(row)
                advance(min(len(answered) * world.data_size, len(rows)), "scored")
        tally.loss = engine.loss
        # A rank that fails must exit, not wait here: its TP group may be in another collective.
        return Tally.merged(all_gather_objects(tally)[:: world.tp])

    def _requests(
        self, dataset: Dataset, row: int, load: Callable[[Prepared], Sample], tally: Tally
    ) -> list[Request[_Place]]:
        """Empty if the row is skipped. The last one carries the row, for its loss."""
        requests, too_long = list[Request[_Place]](), list[_Place]()
        try:
            conversation = dataset[row]
            whole = self.processor.prepare(conversation)
            turns, scored = _answer_turns(conversation), [load(whole)] if whole else []
            images = scored[0].images if scored else []
            for turn in turns[-1 if self.turns == "last" else 0 :]:
                asked = up_to_turn(conversation, turn)
                prompt = self.processor.prepare(asked.prompt(), generation_prompt=True)
                if prompt is None:
                    too_long.append((row, turn, asked.answers))
                    continue
                if len(images) < len(prompt.images):  # the row was cut before them
                    images = load(prompt).images
                sample = Sample(prompt.tokens, prompt.supervised, images[: len(prompt.images)])
                limit = self.max_new_tokens or reply_limit(self.processor.longest(asked.answers))
                requests.append(Request((row, turn, asked.answers), sample, limit))
        except BadRow as error:
            if self.config.data.bad_rows == "skip":
                return []
            raise UserError(f"{error}. Repair it, or set data.bad_rows=skip.") from error
        for place in too_long:
            tally.add(place, Reply("", is_cut=False), score_no_reply(place[2]))
        tally.too_long += len(too_long)
        tally.turns_left_out += len(turns) - len(requests) - len(too_long)
        tally.images[row] = tuple(image.content or 0 for image in images)
        if requests and scored:
            requests[-1] = replace(requests[-1], scored=scored)
            tally.tokens += sum(scored[0].supervised[1:])
        return requests


def _answer_turns(conversation: Conversation) -> list[int]:
    """The last assistant turn, and before it those that answer something and would be trained."""
    turns = conversation.turns
    *earlier, last = (index for index, turn in enumerate(turns) if turn.role == "assistant")
    asked = next(index for index, turn in enumerate(turns) if turn.role == "user")
    return [*(index for index in earlier if turns[index].supervised and index > asked), last]
