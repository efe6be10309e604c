"""A train step: the mean loss, gradient accumulation over the micro-batches, and the update."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule

import dtensor_ext
from tiletune.autotune.step_config import StepConfig
from tiletune.builder.model import ShardedModel
from tiletune.data.batching.micro_batches import MicroBatch
from tiletune.distributed.activation_checkpoint import Checkpointing, apply_checkpointing
from tiletune.distributed.heartbeat import heartbeat
from tiletune.distributed.mesh import World
from tiletune.distributed.shards import local_tensor
from tiletune.models.common.sample_packing import PackedBatch, to_device
from tiletune.training.objectives.loss import SUPERVISED, Loss
from tiletune.training.step_graphs import StepGraphs


@dataclass(frozen=True)
class StepInputs:
    """All that differs between one micro-batch's forward and backward pass and another's."""

    batch: PackedBatch
    targets: Any  # from Loss.targets
    scale: Tensor  # multiplies the summed loss before backward
    checkpointing: Checkpointing


def summed_loss(model: ShardedModel, loss: Loss, batch: PackedBatch, targets: Any) -> Tensor:
    """One sum for each of the loss's metrics."""
    sums: Tensor = model.module(batch, partial(loss.sums, targets))
    return sums


def forward_backward(model: ShardedModel, loss: Loss, inputs: StepInputs) -> Tensor:
    """Accumulates one micro-batch's gradients, and returns its metrics' sums, with no GPU sync."""
    apply_checkpointing(model.module, inputs.checkpointing)
    sums = summed_loss(model, loss, inputs.batch, inputs.targets)
    if sums.requires_grad:
        (sums[0] * inputs.scale).backward()
    elif not model.gathers_once:  # text with a frozen decoder: no backward pass will reshard
        model.release()
    if model.gradients:
        model.gradients.flush()
    return sums.detach()


def step_inputs(
    model: ShardedModel, loss: Loss, micro: MicroBatch, scale: float, step_config: StepConfig
) -> StepInputs:
    """Prepares a micro-batch on the host."""
    batch = model.module.embed_on_host(micro.batch)
    if batch.inputs_embeds is not None and batch.input_ids.is_pinned():
        batch = replace(batch, inputs_embeds=batch.inputs_embeds.pin_memory())
    checkpointing = step_config.checkpointing_for(micro)
    return StepInputs(batch, loss.targets(micro), torch.tensor(scale), checkpointing)


def accumulate_gradients(
    model: ShardedModel,
    micro_batches: Sequence[MicroBatch],
    count: int,
    world: World,
    step_config: StepConfig,
    loss_scale: float = 1.0,
    loss: Loss = SUPERVISED,
    graphs: StepGraphs | None = None,
) -> Tensor:
    """Gradient accumulation of the loss's mean over the global `count`. Returns its metrics."""
    # FSDP averages gradients over the data parallel ranks, and our own gradient buffer sums them.
    scale = loss_scale / count * (1 if model.gradients else world.data_size)
    # FSDP all-reduces only the modules that the last micro-batch runs, so images must come last.
    ordered = sorted(micro_batches, key=lambda micro: micro.batch.images is not None)
    all_inputs = [step_inputs(model, loss, micro, scale, step_config) for micro in ordered]
    work = partial(forward_backward, model, loss)
    if graphs:
        graphs.prepare(work, all_inputs)
    if model.gradients:
        model.gradients.zero()
    total = torch.zeros(len(loss.figures), device=world.device)
    for number, inputs in enumerate(all_inputs, start=1):
        if model.defers_all_reduce:
            cast(FSDPModule, model.module).set_requires_all_reduce(number == len(ordered))
        sums = graphs.replay(inputs) if graphs else None
        total += work(to_device(inputs, world.device)) if sums is None else sums
        heartbeat()
    if model.gradients:
        model.gradients.finish()
    if model.gathers_once or model.mixed_precision:
        model.release()
    if loss_scale != 1:
        for weight in model.trainable.values():
            if weight.grad is not None:
                local_tensor(weight.grad).div_(loss_scale)
    return world.sum_over_data(total / count)


def clip_gradients(model: ShardedModel, max_norm: float | None) -> Tensor:
    """Returns the norm before clipping."""
    limit = torch.inf if max_norm is None else max_norm
    return dtensor_ext.clip_grad_norm_(model.trainable.values(), limit)


def update_weights(optimizer: torch.optim.Optimizer, lr_factor: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = group["peak_lr"] * lr_factor
    optimizer.step()
