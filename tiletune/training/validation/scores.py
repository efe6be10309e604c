"""Validation loss, exact match and ANLS of a sharded model, whose ranks must run in lockstep."""

import io
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image

from tiletune.builder.model import ShardedModel
from tiletune.data.batching.micro_batches import RankBatch
from tiletune.data.conversation import BadRow, Conversation, ImageRef
from tiletune.data.processor import Processor
from tiletune.data.sample import Sample
from tiletune.distributed.collectives import all_gather_objects
from tiletune.distributed.heartbeat import set_stage
from tiletune.distributed.mesh import World
from tiletune.inference.decoding import Sampling, generate
from tiletune.inference.metrics import (
    MEASURES,
    mean_scores,
    reply_limit,
    score_no_reply,
    score_reply,
)
from tiletune.models.common.sample_packing import to_device
from tiletune.training.datasets import Split
from tiletune.training.objectives.loss import Loss
from tiletune.training.train_step import summed_loss


@contextmanager
def evaluating(model: ShardedModel) -> Iterator[None]:
    model.module.eval()
    with torch.no_grad():
        yield
    model.module.train()
    model.release()


def mean_figures(
    model: ShardedModel, loss: Loss, rank_batches: Iterable[RankBatch], world: World, step: int
) -> dict[str, float]:
    """Collective. The loss's metrics, and `samples`: how many were neither too long nor bad."""
    totals = torch.zeros(len(loss.figures) + 3, dtype=torch.float64, device=world.device)
    with evaluating(model):
        for rank_batch in rank_batches:
            counts = [rank_batch.counts[name] for name in ("samples", "dropped", loss.count)]
            totals[-3:] += totals.new_tensor(counts)
            for micro in rank_batch.micro_batches:
                set_stage(f"step {step}, validation")
                batch, targets = to_device((micro.batch, loss.targets(micro)), world.device)
                totals[:-3] += summed_loss(model, loss, batch, targets)
    *sums, samples, dropped, count = world.sum_over_data(totals)
    figures = {name: float(total / count) for name, total in zip(loss.figures, sums, strict=True)}
    if "accuracy" in figures:  # a pair that is too long counts as wrong
        figures["accuracy"] *= float(samples / (samples + dropped))
    return figures | {"samples": int(samples)}


@dataclass(frozen=True)
class _Question:
    prompt: Sample
    answers: Sequence[str] = ()  # none for a filler
    max_new_tokens: int = 1


def reply_scores(
    model: ShardedModel, split: Split, size: int, world: World, check_in: Callable[[], None]
) -> dict[str, float]:
    """Collective. Generates `size` replies per rank at a time, calling `check_in` before each."""
    rows = split.dataset.distinct(split.order.samples.tolist())
    scores: list[dict[str, Any]] = []
    model.module.eval()
    for start in range(0, len(rows), size * world.data_size):
        check_in()
        own = rows[start : start + size * world.data_size][world.data_rank :: world.data_size]
        asked = [_question(split, row) for row in own]
        questions = [question for question in asked if isinstance(question, _Question)]
        scores += (score_no_reply(answers) for answers in asked if isinstance(answers, tuple))
        # FSDP needs every rank to run the same modules, and an image decides which run.
        has_image = any(question.prompt.images for question in questions)
        needs_image = any(all_gather_objects(has_image))
        if not questions or has_image != needs_image:
            questions.append(_filler(split.processor, needs_image))
        replies = _replies(model, questions, split.processor, world)
        model.release()
        pairs = zip(replies, questions, strict=True)
        scores += (score_reply(reply, one.answers) for reply, one in pairs if one.answers)
    model.module.train()
    scores = [score for part in all_gather_objects(scores)[:: world.tp] for score in part]
    means = mean_scores(scores) if scores else dict.fromkeys(MEASURES, 0.0)
    return {measure: means[measure] for measure in MEASURES}


def _replies(
    model: ShardedModel, questions: Sequence[_Question], processor: Processor, world: World
) -> list[str]:
    """Ranks decode in lockstep, so a finished reply keeps decoding until all have finished."""
    replies: list[list[int]] = [[] for _ in questions]
    running = set(range(len(questions)))
    longest = max(all_gather_objects(max(question.max_new_tokens for question in questions)))
    prompts = [question.prompt for question in questions]
    steps = generate(
        model.module, prompts, processor.normalization, (), Sampling(longest), world.device
    )
    with closing(steps):
        for chosen in steps:
            for index in list(running):
                replies[index].append(chosen[index])
                is_full = len(replies[index]) == questions[index].max_new_tokens
                if is_full or chosen[index] in processor.stop_tokens:
                    running.remove(index)
            if not any(all_gather_objects(bool(running))):
                break
    return list(map(processor.decode, replies))


def _question(split: Split, row: int) -> _Question | tuple[str, ...] | None:
    """Only the answers if the prompt is too long. None for a bad row, which is already reported."""
    processor = split.processor
    with suppress(BadRow):
        conversation = split.dataset[row]
        answers = conversation.answers
        if prompt := processor.prepare(conversation.prompt(), generation_prompt=True):
            limit = reply_limit(processor.longest(answers))
            return _Question(processor.load(prompt), answers, limit)
        return answers
    return None


def _filler(processor: Processor, with_image: bool) -> _Question:
    strip = io.BytesIO()
    Image.new("RGB", (8, 1)).save(strip, "PNG")  # which every family cuts into the fewest tiles
    images = [ImageRef("blank", strip.getvalue())] if with_image else []
    question = Conversation.from_prompt("?", images)
    return _Question(processor.load(processor.prepare_prompt(question)))
