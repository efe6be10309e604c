"""Token-by-token generation for a batch of prompts, with cached keys and values."""

from collections.abc import Collection, Generator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from checkpoint.ranks.pulse import beat
from tiletune.data.processing.sample import Normalization, Sample
from tiletune.errors import UserError
from tiletune.inference.decoding.slots import Slots
from tiletune.model.whole import Model


def greedy_tokens(logits: Tensor) -> list[int]:
    highest, tokens = logits.max(dim=1)
    chosen = torch.where(highest.isfinite(), tokens, -1).tolist()
    if -1 in chosen:
        raise overflow_error()
    return chosen


def overflow_error() -> UserError:
    return UserError(
        "The model's output is not finite, as when its activations overflow fp16. Set "
        "train.precision=bf16 or fp32, or look for damage with `tiletune convert PATH --verify`."
    )


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int = 1
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int = 0

    def choose(self, logits: Tensor, generator: torch.Generator) -> list[int]:
        """Draws on the CPU, so that the ranks of a TP group draw alike."""
        likeliest = greedy_tokens(logits)
        if self.temperature == 0:
            return likeliest
        probabilities = (logits.float() / self.temperature).softmax(dim=1)
        ranked, tokens = probabilities.sort(dim=1, descending=True)
        nucleus = ranked * (ranked.cumsum(dim=1) - ranked < self.top_p)
        picks = torch.multinomial(nucleus.cpu(), 1, generator=generator)
        return tokens.cpu().gather(1, picks).flatten().tolist()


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
    slots = Slots(model, len(prompts), normalization, device)
    generator = torch.Generator().manual_seed(sampling.seed)
    with slots.opened():
        running: Collection[int] = range(len(prompts))
        logits, _ = slots.start(dict(enumerate(prompts)))
        for left in reversed(range(sampling.max_new_tokens)):
            chosen = dict(zip(running, sampling.choose(logits, generator), strict=True))
            beat()
            yield chosen
            running = last = {i: token for i, token in chosen.items() if token not in stop_tokens}
            if not (last and left):
                return
            logits = slots.advance(last)
