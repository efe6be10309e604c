"""The tensor-parallel plan: heads, MLP channels and the vocabulary are split over ranks.

Parameters are DTensors, but the arithmetic runs on their local shards. Packed batches have a new
row count almost every time, and with ColwiseParallel and RowwiseParallel each new shape makes
DTensor plan every op again.
"""

from collections.abc import Mapping
from functools import partial
from typing import cast

import torch.nn.functional as F
from torch import Size, Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from tiletune.distributed.shards import local_slices
from tiletune.models.common.decoder import RMSNorm
from tiletune.models.common.frozen_linear import FourBitLinear, Operands
from tiletune.models.common.lora import LoraLinear
from tiletune.models.common.model import Model

# By a parameter's name within its linear layer. With LoRA, B follows the rows and A the columns.
_SPLIT_OUTPUT = dict.fromkeys(("weight", "scales", "bias", "lora_b.weight"), Shard(0))
_SPLIT_INPUT = dict.fromkeys(("weight", "scales", "lora_a.weight"), Shard(1))
_PLAN = {
    **dict.fromkeys(("q_proj", "k_proj", "v_proj", "w1", "w3"), _SPLIT_OUTPUT),
    **dict.fromkeys(("output_proj", "w2"), _SPLIT_INPUT),
}


def apply_tensor_parallel(model: Model, mesh: DeviceMesh) -> None:
    """Outside attention and MLPs, every rank of the group holds the whole activations."""
    for block in model.blocks():
        for region in ("attn", "mlp"):
            _split_region(block.get_submodule(region), mesh)
    if hasattr(model.projector, "w2"):  # an MLP like any other
        _split_region(model.projector, mesh)
        # FSDP warns about returned views.
        model.projector.register_forward_hook(lambda _, __, output: output.clone())
    else:
        _localize(model.projector, _SPLIT_OUTPUT, mesh)
        model.projector.register_forward_pre_hook(partial(_enter, mesh))
        # Cross layers' partial gradients add up locally, and are reduced once, at the projector.
        gradient = Partial() if model.decoder.cross_layers() else Replicate()
        model.projector.register_forward_hook(partial(_gather_image_states, mesh, gradient))

    embedding, head = model.decoder.tok_embeddings, model.decoder.output
    if head is not None:  # the loss takes its shard as it is
        head.weight = _distributed(head.weight, mesh, Shard(0))
    if model.host_weights():
        return
    embedding.weight = _distributed(embedding.weight, mesh, Shard(0))
    first_token = local_slices(embedding.weight)[0].start
    embedding.forward = partial(_embed, mesh, embedding, first_token)  # type: ignore[method-assign]


def splits_input(layer: str) -> bool:
    return _PLAN.get(layer.rpartition(".")[2]) is _SPLIT_INPUT


def whole_logits(states: Tensor, head: Tensor) -> Tensor:
    """[rows, vocabulary] on every rank, whether or not the head is split."""
    if not isinstance(head, DTensor):
        return F.linear(states, head)
    local, shape = F.linear(states, head.to_local()), Size((len(states), len(head)))
    split = DTensor.from_local(
        local, head.device_mesh, [Shard(1)], shape=shape, stride=(shape[1], 1)
    )
    return split.full_tensor()


def _split_region(region: nn.Module, mesh: DeviceMesh) -> None:
    for name, child in region.named_children():
        _localize(child, _PLAN.get(name, {}), mesh)
    region.register_forward_pre_hook(partial(_enter, mesh))
    region.register_forward_hook(partial(_sum_outputs, mesh))


def _localize(layer: nn.Module, plan: Mapping[str, Placement], mesh: DeviceMesh) -> None:
    """Place the parameters, replicating any that the plan omits, and compute on local shards."""
    for name, parameter in list(layer.named_parameters()):
        path, _, attribute = name.rpartition(".")
        placement = plan.get(name.removeprefix("base."), Replicate())
        owner = layer.get_submodule(path)
        setattr(owner, attribute, _distributed(parameter, mesh, placement))
    for module in layer.modules():
        # A class, unlike a patched instance, lets all layers share their compiled graphs.
        module.__class__ = _LOCAL_CLASSES.get(type(module), type(module))


def _distributed(parameter: Tensor, mesh: DeviceMesh, placement: Placement) -> nn.Parameter:
    whole = DTensor.from_local(parameter.detach(), mesh, [Replicate()])
    return nn.Parameter(whole.redistribute(placements=[placement]), parameter.requires_grad)


def _local(parameter: Tensor) -> Tensor:
    """A replicated parameter, such as q_norm, meets only this rank's share of the work."""
    distributed = cast(DTensor, parameter)
    replicated = distributed.placements[0].is_replicate()
    return distributed.to_local(grad_placements=[Partial()] if replicated else None)


def _local_bias(bias: Tensor | None) -> Tensor | None:
    if not isinstance(bias, DTensor):
        return None
    # A replicated one is added on every rank, and the ranks' outputs are about to be summed.
    replicated = bias.placements[0].is_replicate()
    return _local(bias) / bias.device_mesh.size() if replicated else _local(bias)


class _LocalLinear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, _local(self.weight), _local_bias(self.bias))


def _local_operands(whole: Operands) -> Operands:
    scales, lora_a, lora_b = whole.scales, whole.lora_a, whole.lora_b
    return Operands(
        _local(whole.weight),
        None if scales is None else _local(scales),
        _local_bias(whole.bias),
        None if lora_a is None else _local(lora_a),
        None if lora_b is None else _local(lora_b),
        whole.quant,
        whole.lora_scale,
    )


class _LocalFourBitLinear(FourBitLinear):
    def operands(self) -> Operands:
        return _local_operands(super().operands())


class _LocalLoraLinear(LoraLinear):
    def operands(self) -> Operands:
        return _local_operands(super().operands())


class _LocalNorm(RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, x.shape[-1:], _local(self.scale), self.eps)


_LOCAL_CLASSES: dict[type, type] = {
    nn.Linear: _LocalLinear,
    FourBitLinear: _LocalFourBitLinear,
    LoraLinear: _LocalLoraLinear,
    RMSNorm: _LocalNorm,
}


def _embed(mesh: DeviceMesh, module: nn.Embedding, first_token: int, tokens: Tensor) -> Tensor:
    weight, rows = _local(module.weight), tokens - first_token
    held = (rows >= 0) & (rows < len(weight))
    own = F.embedding(rows * held, weight) * held.unsqueeze(1)
    return _sum_outputs(mesh, module, tokens, own).clone()  # FSDP warns about returned views


def _enter(mesh: DeviceMesh, _: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """Nothing in forward. In backward, one all-reduce for all the layers that read the input."""
    x = inputs[0]
    shared = DTensor.from_local(x, mesh, [Replicate()]).to_local(grad_placements=[Partial()])
    return tuple(shared if other is x else other for other in inputs)


def _sum_outputs(mesh: DeviceMesh, _: nn.Module, __: object, output: Tensor) -> Tensor:
    return DTensor.from_local(output, mesh, [Partial()]).full_tensor()


def _gather_image_states(
    mesh: DeviceMesh, gradient: Placement, _: nn.Module, __: object, output: Tensor
) -> Tensor:
    whole = DTensor.from_local(output, mesh, [Shard(1)]).full_tensor(grad_placements=[gradient])
    return whole.clone()  # FSDP warns about returned views
