"""One question to one answer, as a stream of text."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from os import PathLike, fspath

from tiletune.builder.defaults import default_max_new_tokens
from tiletune.builder.preflight import start_job, target_of
from tiletune.builder.weights import model_name, open_weights
from tiletune.config.schema import Config
from tiletune.data.chat.template import today
from tiletune.data.conversation import Conversation, ImageRef, as_bad_row
from tiletune.data.files.pages import image_at, with_pages
from tiletune.data.processor import Processor
from tiletune.distributed.collectives import all_or_none
from tiletune.distributed.heartbeat import set_stage
from tiletune.errors import UserError, printable
from tiletune.inference.engine import Engine
from tiletune.inference.inputs import crop_facts
from tiletune.inference.load import load_for_inference
from tiletune.inference.request import Reply, Request
from tiletune.inference.sampling import Sampling
from tiletune.inference.scheduler import limits_for
from tiletune.models.common.model import Model


@dataclass(frozen=True)
class Question:
    """A field that is None takes the model's default."""

    prompt: str | None
    images: Sequence[str | PathLike[str] | ImageRef]
    system: str | None
    max_new_tokens: int | None

    def conversation(self, config: Config) -> Conversation:
        prompt = config.data.prompt if self.prompt is None else self.prompt
        if prompt is None:
            raise UserError("Give a prompt. This model does not state a question of its own.")
        system = config.data.system if self.system is None else self.system
        images = [i if isinstance(i, ImageRef) else image_at(fspath(i)) for i in self.images]
        question = Conversation.from_prompt(prompt, images, system)
        with as_bad_row(question.origin):
            return with_pages(question)


def stream_reply(
    model: Model,
    processor: Processor,
    config: Config,
    request: Request,
    sampling: Sampling,
    say: Callable[[str], None],
) -> Iterator[Reply]:
    """The reply so far, each time that it grows."""
    device = model.decoder.norm.scale.device
    limits = limits_for(config, model, device, requests=1)
    with closing(Engine(model, processor, limits, device, say, sampling)) as engine:
        for [generation] in engine.generate([request]):
            yield engine.reply(generation)


def cut_notice(reply: Reply, flag: str) -> str | None:
    if reply.is_looped:
        return f"The reply kept repeating itself, and was stopped. To allow that, raise {flag}."
    if reply.is_cut:
        return f"The reply had not ended after {reply.tokens:,} tokens, and was cut. Raise {flag}."
    return None


def stream_answer(config: Config, question: Question, sampling: Sampling) -> Iterator[str]:
    """Collective. Only rank 0 gets the pieces, of which the last is a newline."""
    with start_job(config) as (world, planned):
        with all_or_none():
            processor = Processor(planned, config.data, today(), for_inference=True)
            prompt = processor.load(processor.prepare_prompt(question.conversation(config)))
        if world.rank == 0:
            facts = {"model": model_name(config), **(crop_facts(planned) if prompt.images else {})}
            _remark(*(f"{name}: {fact}" for name, fact in facts.items()))
        source = open_weights(config, merge_adapter=True).source
        spec = target_of(source.description, config).spec
        model = load_for_inference(config, source, spec, world)
        set_stage("generating")
        request = Request(0, prompt, question.max_new_tokens or default_max_new_tokens(planned))
        shown = 0
        for reply in stream_reply(model, processor, config, request, sampling, _remark):
            # A character may span tokens, and decodes as U+FFFD until it is whole.
            ready = len(reply.text.rstrip("\ufffd"))
            if world.rank == 0 and ready > shown:
                yield reply.text[shown:ready]
                shown = ready
        if world.rank == 0:
            yield reply.text[shown:] + "\n"
            _remark(cut_notice(reply, "--max-new-tokens"))


def _remark(*lines: str | None) -> None:
    """Standard output holds the answer alone."""
    for line in filter(None, lines):
        print(printable(line), file=sys.stderr)
