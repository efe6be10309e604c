"""The arithmetic of a step: the token-mean loss, its gradient, and the update."""

from collections.abc import Sequence
from functools import partial
from typing import cast

import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule

import dtensor_ext
from checkpoint.ranks.boxes import local_part
from checkpoint.ranks.pulse import beat
from tiletune.batching.loader import MicroBatch
from tiletune.parallel.loss import summed_cross_entropy
from tiletune.parallel.parallelize import reshard
from tiletune.parallel.world import World
from tiletune.training.building import ShardedModel


def summed_loss(model: ShardedModel, micro: MicroBatch, device: torch.device) -> Tensor:
    inputs = micro.inputs.to(device)
    loss: Tensor = model.module(inputs, partial(summed_cross_entropy, labels=inputs.labels))
    return loss * 0 if micro.is_filler else loss


def accumulate_gradients(
    model: ShardedModel,
    micro_batches: Sequence[MicroBatch],
    supervised_tokens: int,
    world: World,
    loss_scale: float = 1.0,
) -> Tensor:
    """Backpropagate the mean loss over the global batch's supervised tokens, and return it."""
    total = torch.zeros((), device=world.device)
    # The last micro-batch all-reduces only what it runs, so it must run all that the others did.
    ordered = sorted(micro_batches, key=lambda micro: micro.inputs.images is not None)
    for count, micro in enumerate(ordered, start=1):
        if model.defers_all_reduce:
            cast(FSDPModule, model.module).set_requires_all_reduce(count == len(ordered))
        loss = summed_loss(model, micro, world.device) / supervised_tokens
        if loss.requires_grad:
            # FSDP averages over the data ranks, where the token mean needs their sum.
            (loss * (world.data_size * loss_scale)).backward()
        elif not model.gathers_once:  # text alone, with the decoder frozen
            reshard(model.module)
        total += loss.detach()
        beat()
    if model.gathers_once:
        reshard(model.module)
    if loss_scale != 1:
        for weight in model.trainable.values():
            if weight.grad is not None:
                local_part(weight.grad).div_(loss_scale)
    return world.sum_over_data(total)


def clip_gradients(model: ShardedModel, max_norm: float | None) -> Tensor:
    """Returns the norm before clipping."""
    limit = torch.inf if max_norm is None else max_norm
    return dtensor_ext.clip_grad_norm_(model.trainable.values(), limit)


def update_weights(optimizer: torch.optim.Optimizer, rate_fraction: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = group["peak_lr"] * rate_fraction
    optimizer.step()
