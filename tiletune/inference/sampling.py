"""Chooses each next token, and decides when a reply has fallen into a loop."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

SHORTEST_LOOP = 32  # tokens
_LEAST_REPEATS = 3


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int = 0

    def choose(self, logits: Tensor, uniform: Tensor) -> Tensor:
        """[2, sequences]: each token's id, and its log-probability before any temperature.

        The random numbers are an input, so TP ranks draw alike and a CUDA graph holds no RNG.
        """
        log_probs = logits.log_softmax(dim=1, dtype=torch.float32)
        if self.temperature == 0:
            tokens = logits.argmax(dim=1, keepdim=True)
        else:
            ranked, order = (log_probs / self.temperature).softmax(dim=1).sort(descending=True)
            in_nucleus = ranked.cumsum(dim=1) - ranked < self.top_p
            cumulative = torch.where(in_nucleus, ranked, 0).cumsum(dim=1)
            ranks = (cumulative < uniform[:, None] * cumulative[:, -1:]).sum(dim=1, keepdim=True)
            tokens = order.gather(1, ranks)
        return torch.cat([tokens.float(), log_probs.gather(1, tokens)], dim=1).T


GREEDY = Sampling()


def end_of_first_repeat(tokens: Sequence[int], shortest: int) -> int | None:
    """If `tokens` end in a loop of at least `shortest` tokens, the length up to its first repeat.

    For "A B x y x y x y", that keeps "A B x y".
    """
    for period in range(1, len(tokens) // _LEAST_REPEATS + 1):
        end = len(tokens)
        while end > period and tokens[end - 1] == tokens[end - 1 - period]:
            end -= 1
        if len(tokens) - end + period >= max(shortest, _LEAST_REPEATS * period):
            return end
    return None
