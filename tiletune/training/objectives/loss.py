"""A micro-batch's loss, from its final states."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from tiletune.batching.loader import MicroBatch
from tiletune.parallel.loss import summed_cross_entropy


@dataclass(frozen=True)
class Loss:
    figures: tuple[str, ...]  # that are logged: "loss", then any others
    count: str  # each is a mean over this one of a step's counts
    sums: Callable[[MicroBatch, Tensor, Tensor], Tensor]  # of the figures, from states and head


def _cross_entropy(micro: MicroBatch, states: Tensor, head: Tensor) -> Tensor:
    return torch.stack([summed_cross_entropy(states, head, micro.inputs.labels)])


SUPERVISED = Loss(("loss",), "supervised_tokens", _cross_entropy)
