"""Tensor parallelism by a family's plan: heads, MLP channels and the vocabulary are split.

Parameters are DTensors, but the arithmetic runs on their local shards. Packed batches have a new
token count almost every time, and with ColwiseParallel and RowwiseParallel each new shape makes
DTensor run sharding propagation for every op again.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard
from torch.func import functional_call

from checkpoint.keys import matching_prefix
from tiletune.distributed.shards import as_shard, local_slices
from tiletune.models.common.model import Model
from tiletune.models.common.tp_plan import Style
from tiletune.models.registry import family_of

# By a parameter's name within its linear layer. LoRA's B follows the outputs, and A the inputs.
_COLWISE: dict[str, Placement] = {
    **dict.fromkeys(("weight", "scales", "bias", "lora_b.weight"), Shard(0)),
    "lora_a.weight": Replicate(),
}
_ROWWISE: dict[str, Placement] = {
    **dict.fromkeys(("weight", "scales", "lora_a.weight"), Shard(1)),
    **dict.fromkeys(("bias", "lora_b.weight"), Replicate()),
}
_PLACEMENTS: dict[Style, dict[str, Placement]] = {
    "colwise": _COLWISE,
    "colwise_gather": _COLWISE,
    # A contiguous shard of its rows would not hold the same heads of q, k and v.
    "packed_colwise": dict.fromkeys(_COLWISE, Replicate()),
    "rowwise": _ROWWISE,
    "per_head": dict.fromkeys(("weight", "scale", "bias"), Replicate()),
    "vocab": {"weight": Shard(0)},
}
_ON_SHARDS = ("colwise", "packed_colwise", "rowwise", "per_head")


def apply_tensor_parallel(model: Model, mesh: DeviceMesh) -> None:
    """Outside attention and MLPs, every rank of the group holds the whole activations."""
    styles, on_host = planned_styles(model), set(model.host_weights())
    for path, style in (item for item in styles.items() if item[1] != "replicate"):
        layer = model.get_submodule(path)
        for name, parameter in list(layer.named_parameters()):
            if parameter not in on_host:
                owner, _, attribute = name.rpartition(".")
                placement = _PLACEMENTS[style][name.removeprefix("base.")]
                distributed = _distributed(parameter, mesh, placement)
                setattr(layer.get_submodule(owner), attribute, distributed)
        if style == "colwise_gather":
            # Cross-attention layers' partial gradients add up locally, and are reduced once, here.
            gradient = Partial() if model.decoder.cross_layers() else Replicate()
            _localize(layer, mesh, {}).register_forward_hook(partial(_gather, mesh, gradient))
        elif style == "rowwise":
            parent = path.rpartition(".")[0]
            siblings = {
                own.removeprefix(f"{parent}."): kind
                for own, kind in styles.items()
                if own.startswith(f"{parent}.")
            }
            region = _localize(model.get_submodule(parent), mesh, siblings)
            region.register_forward_hook(partial(_sum_outputs, mesh))
            if region is model.projector:  # FSDP warns about returned views
                region.register_forward_hook(lambda _, __, output: output.clone())
    if not on_host:  # an embedding that stays in host memory is not split
        embedding = model.decoder.tok_embeddings
        first_token = local_slices(embedding.weight)[0].start
        embedding.forward = partial(_embed, mesh, embedding, first_token)  # type: ignore[method-assign]


def planned_styles(model: Model) -> dict[str, Style]:
    """Each module's TP style. Raises for a parameter that the plan omits or would get wrong."""
    family, styles = family_of(model.spec), dict[str, Style]()
    for name, _ in model.named_parameters():
        try:
            pattern = matching_prefix(name, family.tp_plan)
        except KeyError:
            raise ValueError(f"{name} is not in the TP plan of {family.title}.") from None
        styles[".".join(name.split(".")[: pattern.count(".") + 1])] = family.tp_plan[pattern]
    # The parent of a rowwise layer computes on shards, and its output is summed over the ranks.
    regions = tuple(p.rpartition(".")[0] + "." for p, style in styles.items() if style == "rowwise")
    for path, style in styles.items():
        if path.startswith(regions) != (style in _ON_SHARDS):
            raise ValueError(
                f"{path} cannot be {style} in the TP plan of {family.title}. The modules beside a "
                "rowwise layer, and only those, are colwise, packed_colwise or per_head."
            )
    return styles


def is_rowwise(model: Model, layer: str) -> bool:
    plan = family_of(model.spec).tp_plan
    return plan[matching_prefix(layer, plan)] == "rowwise"


def whole_logits(states: Tensor, head: Tensor) -> Tensor:
    """[tokens, vocabulary] on every rank, whether or not the head is sharded."""
    if not isinstance(head, DTensor):
        return F.linear(states, head)
    local = F.linear(states, head.to_local())
    return as_shard(local, (len(states), len(head)), head.device_mesh, [Shard(1)]).full_tensor()


class _LocalForward(nn.Module):
    """Calls a module's original `forward` with local shards in place of its DTensor parameters."""

    def __init__(self, module: nn.Module, mesh: DeviceMesh, styles: Mapping[str, Style]) -> None:
        """`styles` are those of the module's children."""
        super().__init__()
        self.module, self.forward = module, module.forward  # for functional_call to run
        self.rank, self.ranks = mesh.get_local_rank(), mesh.size()
        self.summed_biases, self.packed = list[str](), list[str]()
        for child, style in styles.items():
            for name, _ in module.get_submodule(child).named_parameters():
                kind = name.removeprefix("base.")
                if style == "rowwise" and kind == "bias":
                    self.summed_biases.append(f"module.{child}.{name}")
                elif style == "packed_colwise" and _COLWISE[kind].is_shard():
                    self.packed.append(f"module.{child}.{name}")

    def call(self, *inputs: Any) -> Any:
        shards = {name: _local(parameter) for name, parameter in self.named_parameters()}
        for name in self.summed_biases:  # every rank adds it, before the all-reduce
            shards[name] = shards[name] / self.ranks
        for name in self.packed:
            by_rank = torch.unflatten(shards[name], 0, (3, self.ranks, -1))
            shards[name] = by_rank[:, self.rank].flatten(0, 1)
        return functional_call(self, shards, inputs, tie_weights=False)


def _localize(module: nn.Module, mesh: DeviceMesh, styles: Mapping[str, Style]) -> nn.Module:
    module.forward = _LocalForward(module, mesh, styles).call
    module.register_forward_pre_hook(partial(_enter, mesh))
    return module


def _distributed(parameter: Tensor, mesh: DeviceMesh, placement: Placement) -> nn.Parameter:
    whole = DTensor.from_local(parameter.detach(), mesh, [Replicate()])
    return nn.Parameter(whole.redistribute(placements=[placement]), parameter.requires_grad)


def _local(parameter: Tensor) -> Tensor:
    """The local shard. A replicated parameter, such as q_norm, gets a Partial gradient."""
    distributed = cast(DTensor, parameter)
    replicated = distributed.placements[0].is_replicate()
    return distributed.to_local(grad_placements=[Partial()] if replicated else None)


def _embed(mesh: DeviceMesh, module: nn.Embedding, first_token: int, tokens: Tensor) -> Tensor:
    weight, ids = _local(module.weight), tokens - first_token
    held = (ids >= 0) & (ids < len(weight))
    own = F.embedding(ids * held, weight) * held.unsqueeze(1)
    return _sum_outputs(mesh, module, tokens, own).clone()  # FSDP warns about returned views


def _enter(mesh: DeviceMesh, _: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """The identity in forward. In backward, one all-reduce for all layers that read the input."""
    x = inputs[0]
    shared = DTensor.from_local(x, mesh, [Replicate()]).to_local(grad_placements=[Partial()])
    return tuple(shared if other is x else other for other in inputs)


def _sum_outputs(mesh: DeviceMesh, _: nn.Module, __: object, output: Tensor) -> Tensor:
    return DTensor.from_local(output, mesh, [Partial()]).full_tensor()


def _gather(
    mesh: DeviceMesh, gradient: Placement, _: nn.Module, __: object, output: Tensor
) -> Tensor:
    whole = DTensor.from_local(output, mesh, [Shard(1)]).full_tensor(grad_placements=[gradient])
    return whole.clone()  # FSDP warns about returned views
