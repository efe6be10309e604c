"""The loss of direct preference optimization."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from tiletune.config.schema import Config
from tiletune.data.batching.micro_batches import MicroBatch
from tiletune.distributed.loss_parallel import cross_entropies
from tiletune.models.common.attention import padded_sequences
from tiletune.training.objectives.loss import Loss

FIGURES = ("loss", "chosen_reward", "rejected_reward", "margin", "accuracy")


@dataclass(frozen=True)
class Pairs:
    """A micro-batch's preference pairs, padded with empty ones."""

    labels: Tensor
    answer_tokens: Tensor  # [pairs, 2] the number of labels of the chosen and the rejected answer
    reference: Tensor  # [pairs, 2] the starting model's log-probabilities
    mean_tokens: Tensor  # the mean length of a chosen answer in the global batch

    @classmethod
    def of(cls, micro: MicroBatch, reference: Tensor | None = None) -> Self:
        real = len(micro.rows)
        padded = padded_sequences(2 * real) // 2
        tokens, start = torch.zeros(padded, 2, dtype=torch.long), torch.zeros(padded, 2)
        tokens[:real] = torch.tensor(micro.answer_tokens[: 2 * real]).view(real, 2)
        if reference is not None:
            start[:real] = reference
        return cls(micro.batch.labels, tokens, start, torch.tensor(micro.mean_answer_tokens))

    def log_probabilities(self, states: Tensor, head: Tensor) -> Tensor:
        """[pairs, 2], of the chosen and the rejected answer."""
        lengths = self.answer_tokens.view(-1, 1)
        ends, places = lengths.cumsum(0), torch.arange(len(self.labels), device=lengths.device)
        # A mask, since index_add would sum in any order on a GPU.
        is_own = (places >= ends - lengths) & (places < ends)
        losses = cross_entropies(states, head, self.labels)
        return -torch.where(is_own, losses, 0).sum(1).view(-1, 2)


def preference_loss(config: Config, reference: Callable[[Sequence[int]], Tensor]) -> Loss:
    """`reference` returns the reference model's `log_probabilities` for the given dataset rows."""

    def sums(pairs: Pairs, states: Tensor, head: Tensor) -> Tensor:
        own, tokens = pairs.log_probabilities(states, head), pairs.answer_tokens[:, 0]
        chosen, rejected = (config.dpo.beta * (own - pairs.reference)).unbind(1)
        loss = -F.logsigmoid(chosen - rejected)
        if config.dpo.sft_weight:
            # A mean over the step's tokens, as in TRL. Version 1 took each pair's own mean.
            divisor = tokens.clamp(min=1) if config.is_version_1 else pairs.mean_tokens
            loss = loss - config.dpo.sft_weight * own[:, 0] / divisor
        figures = torch.stack([loss, chosen, rejected, chosen - rejected, chosen > rejected])
        return (figures * (tokens > 0)).sum(1)

    return Loss(FIGURES, "samples", lambda micro: Pairs.of(micro, reference(micro.rows)), sums)
