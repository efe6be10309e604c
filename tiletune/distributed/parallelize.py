"""Parallelism, applied from outside the model: compilation, TP, then FSDP."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from typing import cast

import torch
from torch import nn
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FSDPModule,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
)
from torch.distributed.tensor import DTensor, Shard

from tiletune.config.schema import Config, MeshConfig
from tiletune.distributed.mesh import World
from tiletune.distributed.tensor_parallel import apply_tensor_parallel
from tiletune.errors import UserError
from tiletune.models.common.block import Block
from tiletune.models.common.model import Model

_GATHERS_BYTES_SINCE = "2.12"


def parallelize(model: Model, world: World, config: Config, compute_dtype: torch.dtype) -> None:
    if config.train.compile:
        for block in model.blocks():
            _compile(block)
    if world.tp > 1:  # second, so that the compiled code sees plain local shards
        apply_tensor_parallel(model, world.mesh["tp"])
    if uses_fsdp(config, world.size, compute_dtype):
        once = gathers_once(config, world.mesh["shard"].size())
        _apply_fsdp(model, world, config.mesh, compute_dtype, once)


def uses_fsdp(config: Config, ranks: int, compute_dtype: torch.dtype) -> bool:
    """Plain data parallel ranks need FSDP only to offload, or to cast one layer at a time."""
    casts_by_layer = compute_dtype != torch.float32 and not gathers_once(config, shards=1)
    return ranks > config.mesh.replicate or config.mesh.cpu_offload or casts_by_layer


def reshard(model: nn.Module) -> None:
    """Free gathered weights after a forward pass that no backward pass follows."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


@contextmanager
def gathered(model: Model, config: Config, world: World) -> Iterator[None]:
    """Collective. Within the block, a forward pass runs no FSDP collective. Reshard after it."""
    _set_resharding(model, False)
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.unshard()
    yield
    _set_resharding(model, not gathers_once(config, world.mesh["shard"].size()))


def _set_resharding(model: Model, after_forward: bool) -> None:
    cast(FSDPModule, model).set_reshard_after_forward(after_forward)
    # The head's backward directly follows its forward, so it stays gathered.
    cast(FSDPModule, model.decoder.output or model).set_reshard_after_forward(False, recurse=False)


def defers_all_reduce(config: MeshConfig) -> bool:
    """Whether HSDP all-reduces once per step. Gradients wait on the GPU, so not with offload."""
    return config.replicate > 1 and not config.cpu_offload


def gathers_once(config: Config, shards: int) -> bool:
    """Whether weights stay gathered for a whole step. Unsharded, LoRA gathers only its factors."""
    only_factors = shards == 1 and not config.mesh.cpu_offload and config.lora.is_on
    return only_factors or not config.mesh.reshard_after_forward


def _compile(block: Block) -> None:
    """Compiles the projections and the MLP, not the attention kernel, for any token count."""
    # Encoder, decoder and cross-attention layers share code, each with and without gradients.
    torch.compiler.config.recompile_limit = max(torch.compiler.config.recompile_limit, 32)
    projection = "project_cross" if block.is_cross_attention else "project_self"
    for module, method in ((block.attn, projection), (block.mlp, "forward")):
        compiled = torch.compile(getattr(module, method), dynamic=True, fullgraph=True)
        setattr(module, method, compiled)


def _apply_fsdp(
    model: Model, world: World, config: MeshConfig, dtype: torch.dtype, once: bool
) -> None:
    mesh = world.mesh["replicate", "shard"] if config.replicate > 1 else world.mesh["shard"]
    offload = CPUOffloadPolicy(pin_memory=world.device.type == "cuda")
    shards = mesh.size(mesh.ndim - 1)
    # With a single shard, FSDP would only copy these frozen weights in every pass.
    as_they_are = {
        p for p in model.parameters() if not p.requires_grad and p.dtype in (dtype, torch.uint8)
    }
    ignored = as_they_are if shards == 1 and not config.cpu_offload else set()
    gathers_bytes = any(p.dtype == torch.uint8 for p in as_they_are - ignored)
    if gathers_bytes and torch.__version__ < _GATHERS_BYTES_SINCE:
        raise UserError(
            f"FSDP in torch {torch.__version__} cannot shard or offload 4-bit weights. Install "
            f"torch {_GATHERS_BYTES_SINCE} or later, or use only mesh.tp and mesh.replicate."
        )
    shard = partial(
        fully_shard,
        mesh=mesh,
        # No cast of inputs: activations already have this dtype, and rotary angles must stay fp32.
        mp_policy=MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False),
        offload_policy=offload if config.cpu_offload else OffloadPolicy(),
        shard_placement_fn=partial(_placement, shards=shards),
        ignored_params={*ignored, *model.host_weights()},
    )
    decoder = model.decoder
    for module in (*model.blocks(), model.encoder, model.projector):
        shard(module)
    if decoder.output is not None:  # a tied embedding is needed at both ends, so the root keeps it
        shard(decoder.tok_embeddings)
        shard(decoder.output)
    shard(model)
    _set_resharding(model, not once)
    cast(FSDPModule, model).set_reshard_after_backward(not once)
    for block, following in pairwise(model.blocks()):
        # A batch without images skips the cross layers.
        if following not in decoder.cross_layers():
            block.set_modules_to_forward_prefetch([following])  # type: ignore[operator]


def _placement(parameter: nn.Parameter, shards: int) -> Shard:
    """FSDP pads dim 0 to the rank count, which would grow a [4, ...] table 16x on 64 ranks."""
    is_table = parameter.ndim == 4 and not isinstance(parameter, DTensor)
    if is_table and len(parameter) < shards and parameter.shape[-1] % shards == 0:
        return Shard(parameter.ndim - 1)
    return Shard(0)
