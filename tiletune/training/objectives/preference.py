"""The loss of direct preference optimization."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from tiletune.batching.loader import MicroBatch
from tiletune.config import DpoConfig
from tiletune.parallel.loss import cross_entropies
from tiletune.training.objectives.loss import Loss

FIGURES = ("loss", "chosen_reward", "rejected_reward", "margin", "accuracy")


def answer_log_probabilities(micro: MicroBatch, states: Tensor, head: Tensor) -> Tensor:
    """[pairs, 2], of the chosen and the rejected answer. A filler's one sample stands for both."""
    by_sample = cross_entropies(states, head, micro.inputs.labels).split(list(micro.answer_tokens))
    sums = -torch.stack([own.sum() for own in by_sample])
    return sums.expand(1, 2) if micro.is_filler else sums.view(-1, 2)


def preference_loss(config: DpoConfig, reference: Callable[[Sequence[int]], Tensor]) -> Loss:
    """`reference` gives the starting model's `answer_log_probabilities` of a dataset's rows."""

    def sums(micro: MicroBatch, states: Tensor, head: Tensor) -> Tensor:
        own = answer_log_probabilities(micro, states, head)
        start = own.detach() if micro.is_filler else reference(micro.rows).to(own.device)
        chosen, rejected = (config.beta * (own - start)).unbind(1)
        loss = -F.logsigmoid(chosen - rejected)
        if config.sft_weight:
            tokens = own.new_tensor(micro.answer_tokens[::2])
            loss = loss - config.sft_weight * own[:, 0] / tokens
        return torch.stack([loss, chosen, rejected, chosen - rejected, chosen > rejected]).sum(1)

    return Loss(FIGURES, "samples", sums)
