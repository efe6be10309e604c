"""A model's loss on each row, and the scores of its replies. One data rank takes a row."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

import torch

from checkpoint.ranks.agreement import from_every_rank
from tiletune.config import Config
from tiletune.data.dataset import Dataset
from tiletune.data.processing.processor import Processor
from tiletune.data.processing.sample import Sample
from tiletune.data.rows.conversation import BadRow, Conversation
from tiletune.display import Display
from tiletune.errors import UserError
from tiletune.inference.generation import greedy_replies
from tiletune.inference.scores import score_reply
from tiletune.model.whole import Model
from tiletune.parallel.loss import summed_cross_entropy
from tiletune.parallel.world import World

Turns = Literal["last", "all"]


@dataclass
class Tally:
    loss: float = 0.0
    tokens: int = 0
    turns_left_out: int = 0
    cut_replies: int = 0
    replies: dict[tuple[int, int], dict[str, Any]] = field(default_factory=dict)  # by row and turn


@dataclass(frozen=True)
class _Loaded:
    conversation: Conversation
    whole: Sample
    prompts: dict[int, Sample]  # by the turn that answers each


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
        own, size = rows[world.data_rank :: world.data_size], self.config.train.inference_batch_size
        tally = Tally()
        title = f"tile size {self.model.spec.vision.tile_size}"
        with display.bar(title, len(rows), transient=True) as advance:
            for start in range(0, len(own), size):
                batch = {r: x for r in own[start : start + size] if (x := self._load(dataset, r))}
                if batch:
                    self._add_loss([row.whole for row in batch.values()], tally, world.device)
                    self._add_replies(batch, size, tally)
                advance(min((start + size) * world.data_size, len(rows)), "scored")
        # A rank that fails must exit, not wait here: its TP group may be in another collective.
        parts = from_every_rank(tally)[:: world.tp]
        return Tally(
            loss=sum(part.loss for part in parts),
            tokens=sum(part.tokens for part in parts),
            turns_left_out=sum(part.turns_left_out for part in parts),
            cut_replies=sum(part.cut_replies for part in parts),
            replies=dict(sorted(pair for part in parts for pair in part.replies.items())),
        )

    @torch.no_grad()
    def _add_loss(self, samples: list[Sample], tally: Tally, device: torch.device) -> None:
        inputs = self.processor.architecture.pack(samples, self.processor.normalization).to(device)
        tally.loss += float(self.model(inputs, partial(summed_cross_entropy, labels=inputs.labels)))
        tally.tokens += len(inputs.labels)

    def _add_replies(self, batch: dict[int, _Loaded], size: int, tally: Tally) -> None:
        for loaded in batch.values():
            tally.turns_left_out += len(_answer_turns(loaded.conversation)) - len(loaded.prompts)
        places = [(row, turn) for row, loaded in batch.items() for turn in loaded.prompts]
        for start in range(0, len(places), size):
            asked = places[start : start + size]
            prompts = [batch[row].prompts[turn] for row, turn in asked]
            replies = greedy_replies(self.model, prompts, self.processor, self.max_new_tokens)
            for (row, turn), reply in zip(asked, replies, strict=True):
                answers = list(up_to_turn(batch[row].conversation, turn).answers)
                scores = score_reply(reply.text, answers)
                tally.replies[row, turn] = {"prediction": reply.text, "answers": answers, **scores}
                tally.cut_replies += reply.is_cut

    def _load(self, dataset: Dataset, row: int) -> _Loaded | None:
        """None if the row is dropped or skipped."""
        processor = self.processor
        try:
            conversation = dataset[row]
            if (whole := processor.prepare(conversation)) is None:
                return None
            sample, prompts = processor.load(whole), {}
            for turn in _answer_turns(conversation)[-1 if self.turns == "last" else 0 :]:
                question = up_to_turn(conversation, turn).prompt()
                if (prompt := processor.prepare(question, generation_prompt=True)) is None:
                    return None
                images = sample.images[: len(prompt.images)]
                prompts[turn] = (
                    Sample(prompt.tokens, prompt.supervised, images)
                    if len(images) == len(prompt.images)
                    else processor.load(prompt)
                )
            return _Loaded(conversation, sample, prompts)
        except BadRow as error:
            if self.config.data.bad_rows == "skip":
                return None
            raise UserError(f"{error}. Repair it, or set data.bad_rows=skip.") from error


def _answer_turns(conversation: Conversation) -> list[int]:
    """The last assistant turn, and before it those that answer something and would be trained."""
    turns = conversation.turns
    *earlier, last = (index for index, turn in enumerate(turns) if turn.role == "assistant")
    asked = next(index for index, turn in enumerate(turns) if turn.role == "user")
    return [*(index for index in earlier if turns[index].supervised and index > asked), last]
