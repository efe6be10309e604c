"""A micro-batch's loss, from its final states."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tiletune.data.batching.micro_batches import MicroBatch
from tiletune.distributed.loss_parallel import summed_cross_entropy


@dataclass(frozen=True)
class Loss:
    figures: tuple[str, ...]  # that are logged: "loss", then any others
    count: str  # each is a mean over this one of a step's counts
    # On the host, all that `sums` needs of a micro-batch: a tensor, or a dataclass of them.
    targets: Callable[[MicroBatch], Any]
    # The figures' sums, from the targets, the final states and the head. A CUDA graph captures it.
    sums: Callable[[Any, Tensor, Tensor], Tensor]


def _cross_entropy(labels: Tensor, states: Tensor, head: Tensor) -> Tensor:
    return torch.stack([summed_cross_entropy(states, head, labels)])


SUPERVISED = Loss(("loss",), "supervised_tokens", lambda micro: micro.batch.labels, _cross_entropy)
