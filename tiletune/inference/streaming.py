"""One question to one answer, as a stream of text."""

from collections.abc import Iterator

from checkpoint.ranks.agreement import all_or_none
from checkpoint.ranks.pulse import begin
from tiletune.assembly.preflight import start_job, target_of
from tiletune.assembly.starting_weights import open_weights
from tiletune.config import Config
from tiletune.data.processing.chat_template import today
from tiletune.data.processing.processor import Processor
from tiletune.data.rows.conversation import Conversation
from tiletune.inference.decoding.generation import Sampling, generate
from tiletune.inference.loading import load_for_inference


def stream_answer(config: Config, question: Conversation, sampling: Sampling) -> Iterator[str]:
    """Collective. Only rank 0 gets the pieces, of which the last is a newline."""
    with start_job(config) as (world, planned):
        with all_or_none():
            processor = Processor(planned, config.data, today())
            prompt = processor.load(processor.prepare_prompt(question))
        source = open_weights(config, merge_adapter=True).source
        spec = target_of(source.description, config.model).spec
        model = load_for_inference(config, source, spec, world)
        begin("generating")
        tokens: list[int] = []
        text, shown = "", 0
        stops = processor.stop_tokens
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
