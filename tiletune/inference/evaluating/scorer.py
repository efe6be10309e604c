"""A model's loss on each row, and the scores of its replies. One data rank takes a row."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from checkpoint.ranks.agreement import from_every_rank
from tiletune.batching.same_images import linked_by_images, share_out
from tiletune.config import Config
from tiletune.data.dataset import Dataset
from tiletune.data.processing.processor import Prepared, Processor
from tiletune.data.processing.sample import Sample
from tiletune.data.rows.conversation import BadRow, Conversation
from tiletune.display import Display
from tiletune.errors import UserError
from tiletune.inference.decoding.batch_size import slots_for
from tiletune.inference.decoding.replying import Replier, Request
from tiletune.inference.evaluating.measures import score_reply
from tiletune.model.whole import Model
from tiletune.parallel.world import World

Turns = Literal["last", "all"]
_Place = tuple[int, int, tuple[str, ...]]  # a row, a turn and its right answers


@dataclass
class Tally:
    loss: float = 0.0
    tokens: int = 0
    turns_left_out: int = 0
    cut_replies: int = 0
    replies: dict[tuple[int, int], dict[str, Any]] = field(default_factory=dict)  # by row and turn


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
    max_new_tokens: int
    turns: Turns

    def score_all(
        self, dataset: Dataset, rows: Sequence[int], world: World, display: Display
    ) -> Tally:
        """Collective."""
        own = share_out(linked_by_images(dataset, rows), world.data_size)[world.data_rank]
        slots = slots_for(self.config, self.model, world.device, self.max_new_tokens)
        replier = Replier(self.model, self.processor, slots, self.max_new_tokens)
        tally, load = Tally(), self.processor.loader()
        requests = (request for row in own for request in self._requests(dataset, row, load, tally))
        title, answered = f"tile size {self.model.spec.vision.tile_size}", set()
        with display.bar(title, len(rows), transient=True) as advance:
            for (row, turn, answers), reply in replier.replies(requests):
                scores = score_reply(reply.text, answers)
                tally.replies[row, turn] = {
                    "prediction": reply.text,
                    "answers": [*answers],
                    **scores,
                }
                tally.cut_replies += reply.is_cut
                answered.add(row)
                advance(min(len(answered) * world.data_size, len(rows)), "scored")
        tally.loss = replier.loss
        # A rank that fails must exit, not wait here: its TP group may be in another collective.
        parts = from_every_rank(tally)[:: world.tp]
        return Tally(
            loss=sum(part.loss for part in parts),
            tokens=sum(part.tokens for part in parts),
            turns_left_out=sum(part.turns_left_out for part in parts),
            cut_replies=sum(part.cut_replies for part in parts),
            replies=dict(sorted(pair for part in parts for pair in part.replies.items())),
        )

    def _requests(
        self, dataset: Dataset, row: int, load: Callable[[Prepared], Sample], tally: Tally
    ) -> list[Request[_Place]]:
        """Empty if the row is dropped or skipped. The last one carries the row, for its loss."""
        try:
            conversation, requests = dataset[row], []
            if (whole := self.processor.prepare(conversation)) is None:
                return []
            turns, scored = _answer_turns(conversation), load(whole)
            for turn in turns[-1 if self.turns == "last" else 0 :]:
                asked = up_to_turn(conversation, turn)
                prompt = self.processor.prepare(asked.prompt(), generation_prompt=True)
                if prompt is None:
                    return []
                sample = Sample(
                    prompt.tokens, prompt.supervised, scored.images[: len(prompt.images)]
                )
                if len(sample.images) < len(prompt.images):  # the row was cut before them
                    sample = load(prompt)
                requests.append(
                    Request((row, turn, asked.answers), sample, [scored] * (turn == turns[-1]))
                )
        except BadRow as error:
            if self.config.data.bad_rows == "skip":
                return []
            raise UserError(f"{error}. Repair it, or set data.bad_rows=skip.") from error
        tally.tokens += sum(scored.supervised[1:])
        tally.turns_left_out += len(turns) - len(requests)
        return requests


def _answer_turns(conversation: Conversation) -> list[int]:
    """The last assistant turn, and before it those that answer something and would be trained."""
    turns = conversation.turns
    *earlier, last = (index for index, turn in enumerate(turns) if turn.role == "assistant")
    asked = next(index for index, turn in enumerate(turns) if turn.role == "user")
    return [*(index for index in earlier if turns[index].supervised and index > asked), last]
