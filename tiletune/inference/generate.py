"""One question to one answer, as a stream of text."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from os import PathLike

from checkpoint.source import Description
from tiletune.builder.defaults import default_max_new_tokens
from tiletune.builder.preflight import start_job, target_of
from tiletune.builder.weights import model_name, open_weights
from tiletune.config.schema import Config
from tiletune.data.chat.template import today
from tiletune.data.conversation import Conversation, ImageRef
from tiletune.data.processor import Processor
from tiletune.distributed.collectives import all_or_none
from tiletune.distributed.heartbeat import set_stage
from tiletune.errors import UserError, printable
from tiletune.inference.decoding import Sampling, generate
from tiletune.inference.inputs import crop_facts
from tiletune.inference.load import load_for_inference


@dataclass(frozen=True)
class Question:
    """What is None takes the model's default."""

    prompt: str | None
    images: Sequence[str | PathLike[str] | ImageRef]
    system: str | None
    max_new_tokens: int | None

    def conversation(self, config: Config) -> Conversation:
        prompt = config.data.prompt if self.prompt is None else self.prompt
        if prompt is None:
            raise UserError("Give a prompt. This model does not state a question of its own.")
        system = config.data.system if self.system is None else self.system
        return Conversation.from_prompt(prompt, self.images, system)

    def limited(self, sampling: Sampling, model: Description) -> Sampling:
        return replace(
            sampling, max_new_tokens=self.max_new_tokens or default_max_new_tokens(model)
        )


def cut_notice(tokens: Sequence[int], processor: Processor, flag: str) -> str | None:
    if tokens[-1] in processor.stop_tokens:
        return None
    return f"The reply had not ended after {len(tokens):,} tokens, and was cut. Raise {flag}."


def stream_answer(config: Config, question: Question, sampling: Sampling) -> Iterator[str]:
    """Collective. Only rank 0 gets the pieces, of which the last is a newline."""
    with start_job(config) as (world, planned):
        with all_or_none():
            processor = Processor(planned, config.data, today(), for_inference=True)
            prompt = processor.load(processor.prepare_prompt(question.conversation(config)))
        if world.rank == 0:
            facts = {"model": model_name(config), **(crop_facts(planned) if prompt.images else {})}
            _remark(f"{name}: {fact}" for name, fact in facts.items())
        source = open_weights(config, merge_adapter=True).source
        spec = target_of(source.description, config).spec
        model = load_for_inference(config, source, spec, world)
        set_stage("generating")
        tokens: list[int] = []
        text, shown = "", 0
        stops, sampling = processor.stop_tokens, question.limited(sampling, planned)
        for chosen in generate(model, [prompt], processor.normalization, stops, sampling):
            tokens.append(chosen[0])
            text = processor.decode(tokens)
            # A character may span tokens, and decodes as U+FFFD until it is whole.
            ready = len(text.rstrip("\ufffd"))
            if world.rank == 0 and ready > shown:
                yield text[shown:ready]
                shown = ready
        if world.rank == 0:
            yield text[shown:] + "\n"
            _remark([cut_notice(tokens, processor, "--max-new-tokens")])


def _remark(lines: Iterable[str | None]) -> None:
    """Standard output holds the answer alone."""
    for line in filter(None, lines):
        print(printable(line), file=sys.stderr)
