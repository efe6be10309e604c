"""Token-by-token generation for a batch of prompts, with cached keys and values."""

from collections.abc import Collection, Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from checkpoint.ranks.pulse import beat
from tiletune.data.processing.processor import Processor
from tiletune.data.processing.sample import Normalization, Sample
from tiletune.families import architecture_of
from tiletune.model.attention import Attention
from tiletune.model.decoding import KVCache, plan_decoding, prompt_rows
from tiletune.model.inputs import Inputs, sample_rows
from tiletune.model.whole import Model
from tiletune.parallel.tensor_parallel import whole_logits


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int = 0

    def choose(self, logits: Tensor, generator: torch.Generator) -> list[int]:
        """Draws on the CPU, so that the ranks of a TP group draw alike."""
        if self.temperature == 0:
            return logits.argmax(dim=1).tolist()
        probabilities = (logits.float() / self.temperature).softmax(dim=1)
        ranked, tokens = probabilities.sort(dim=1, descending=True)
        nucleus = ranked * (ranked.cumsum(dim=1) - ranked < self.top_p)
        picks = torch.multinomial(nucleus.cpu(), 1, generator=generator)
        return tokens.cpu().gather(1, picks).flatten().tolist()


class Reply(NamedTuple):
    text: str
    is_cut: bool  # it had not ended by the limit of new tokens


def greedy_replies(
    model: Model, prompts: Sequence[Sample], processor: Processor, max_new_tokens: int
) -> list[Reply]:
    if not prompts:
        return []
    replies: list[list[int]] = [[] for _ in prompts]
    stops, sampling = processor.stop_tokens, Sampling(max_new_tokens)
    for chosen in generate(model, prompts, processor.normalization, stops, sampling):
        for index, token in chosen.items():
            replies[index].append(token)
    return [Reply(processor.decode(tokens), tokens[-1] not in stops) for tokens in replies]


def cut_notice(replies: int, max_new_tokens: int) -> str:
    return (
        f"Warning: {replies:,} of the replies had not ended after {max_new_tokens:,} tokens. "
        "If answers are that long, raise --max-new-tokens."
    )


@torch.no_grad()
def generate(
    model: Model,
    prompts: Sequence[Sample],
    normalization: Normalization,
    stop_tokens: Collection[int],
    sampling: Sampling,
    device: torch.device | None = None,  # where the model computes, if its weights lie elsewhere
) -> Generator[dict[int, int], None, None]:
    """For each position, the new token of every unfinished prompt. Stop tokens are included."""
    device = device or model.decoder.norm.scale.device
    inputs, plan_cross = architecture_of(model.spec).pack_prompts(prompts, normalization)
    rows, lengths = sample_rows(prompts), [len(prompt.tokens) for prompt in prompts]
    inputs = replace(inputs, read_rows=torch.stack([own[-1] for own in rows]))
    generator = torch.Generator().manual_seed(sampling.seed)
    slot_rows, running = prompt_rows(rows), list(range(len(prompts)))
    with _caching(model):
        for _ in range(sampling.max_new_tokens):
            logits = model(inputs.to(device), whole_logits)
            chosen = dict(zip(running, sampling.choose(logits, generator), strict=True))
            beat()
            yield chosen
            running = [index for index in running if chosen[index] not in stop_tokens]
            if not running:
                return
            for index in running:
                lengths[index] += 1
            plan, every = plan_decoding(slot_rows, lengths, running), torch.arange(len(running))
            tokens = torch.tensor([chosen[index] for index in running])
            inputs = Inputs(tokens, plan.places, plan, every, every[:0], cross=plan_cross(running))


@contextmanager
def _caching(model: Model) -> Iterator[None]:
    layers = [module for module in model.decoder.modules() if isinstance(module, Attention)]
    for layer in layers:
        layer.cache = KVCache()
    try:
        yield
    finally:
        for layer in layers:
            layer.cache = None
