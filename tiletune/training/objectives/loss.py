"""A micro-batch's loss, from its final hidden states."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tiletune.data.batching.micro_batches import MicroBatch
from tiletune.distributed.loss_parallel import summed_cross_entropy


@dataclass(frozen=True)
class Loss:
    figures: tuple[str, ...]  # the names of the logged metrics, with "loss" first
    count: str  # the batch count that they are averaged over, such as "supervised_tokens"
    # Extracts on the host what `sums` needs of a micro-batch: a tensor, or a dataclass of tensors.
    targets: Callable[[MicroBatch], Any]
    # (targets, hidden states, LM head) -> one sum per metric. A CUDA graph may capture it.
    sums: Callable[[Any, Tensor, Tensor], Tensor]


def _cross_entropy(labels: Tensor, states: Tensor, head: Tensor) -> Tensor:
    return torch.stack([summed_cross_entropy(states, head, labels)])


SUPERVISED = Loss(("loss",), "supervised_tokens", lambda micro: micro.batch.labels, _cross_entropy)
