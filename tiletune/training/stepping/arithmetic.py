"""The arithmetic of a step: the mean loss, its gradient, and the update."""

from collections.abc import Sequence
from functools import partial
from typing import cast

import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule

import dtensor_ext
from checkpoint.ranks.boxes import local_part
from checkpoint.ranks.pulse import beat
from tiletune.assembly.building import ShardedModel
from tiletune.batching.loader import MicroBatch
from tiletune.parallel.world import World
from tiletune.training.objectives.loss import SUPERVISED, Loss


def summed_loss(model: ShardedModel, micro: MicroBatch, device: torch.device, loss: Loss) -> Tensor:
    """One sum for each of its figures."""
    micro = micro.to(device)
    sums: Tensor = model.module(micro.inputs, partial(loss.sums, micro))
    return sums * (not micro.is_filler)


def accumulate_gradients(
    model: ShardedModel,
    micro_batches: Sequence[MicroBatch],
    count: int,
    world: World,
    loss_scale: float = 1.0,
    loss: Loss = SUPERVISED,
) -> Tensor:
    """Backpropagate the loss's mean over the global batch's `count`, and return its figures."""
    total = torch.zeros(len(loss.figures), device=world.device)
    # The last micro-batch all-reduces only what it runs, so it must run all that the others did.
    ordered = sorted(micro_batches, key=lambda micro: micro.inputs.images is not None)
    for number, micro in enumerate(ordered, start=1):
        if model.defers_all_reduce:
            cast(FSDPModule, model.module).set_requires_all_reduce(number == len(ordered))
        figures = summed_loss(model, micro, world.device, loss) / count
        if figures.requires_grad:
            # FSDP averages over the data ranks, where the mean needs their sum.
            (figures[0] * (world.data_size * loss_scale)).backward()
        elif not model.gathers_once:  # text alone, with the decoder frozen
            model.release()
        total += figures.detach()
        beat()
    if model.gathers_once:
        model.release()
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
