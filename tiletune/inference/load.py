"""A model for inference: whole on each rank or TP group, or sharded where that cannot fit."""

from math import prod

import torch

from checkpoint.keys import EMBEDDING
from checkpoint.load import load_weights
from checkpoint.quantization.load import linear_weights
from checkpoint.quantization.nf4 import QuantConfig
from checkpoint.source import Source
from checkpoint.spec import ModelSpec
from tiletune.autotune.device import free_bytes
from tiletune.builder.model import compute_dtype
from tiletune.builder.quantize import (
    is_quantized,
    keep_embedding_on_host,
    load_quantized,
    plan_quantization,
    quantize_layers,
    unquantized,
)
from tiletune.builder.weights import open_unmerged
from tiletune.config.schema import Config
from tiletune.data.sample import Sample
from tiletune.distributed.collectives import all_gather_objects
from tiletune.distributed.heartbeat import set_stage
from tiletune.distributed.mesh import World
from tiletune.distributed.parallelize import parallelize
from tiletune.distributed.shards import local_slices, local_tensor
from tiletune.distributed.tensor_parallel import apply_tensor_parallel
from tiletune.models.common.lora import add_adapters
from tiletune.models.common.model import Model
from tiletune.models.registry import family_of, tensor_shapes


def load_for_inference(
    config: Config, source: Source, spec: ModelSpec, world: World, *, sharded: bool = False
) -> Model:
    """Without FSDP unless `sharded`, so that no rank waits for another's rows."""
    set_stage("loading the weights")
    base, adapter, quantized = source, None, dict[str, QuantConfig]()
    if is_four_bit := is_quantized(config, source.description):
        # An adapter stays beside the quantized weights, as it was trained.
        base, adapter, source = open_unmerged(config)
        spec = source.description.spec.with_geometry(spec.geometry).resized(numerics=spec.numerics)
        quantized |= plan_quantization(config, base, adapter.full_weights if adapter else ())
    dtype = compute_dtype(config, spec, world.device)
    with torch.device("meta"):
        model = family_of(spec).build()
        add_adapters(model, adapter.layers if adapter else {}, dropout=0)
        quantize_layers(model.to(dtype), quantized, world.tp)
        if is_four_bit:
            keep_embedding_on_host(model, source.dtypes[EMBEDDING], dtype)
    model.requires_grad_(False)
    if sharded:
        parallelize(model, world, config, dtype)
    elif world.tp > 1:
        apply_tensor_parallel(model, world.mesh["tp"])
    model.allocate("cpu" if sharded and config.mesh.cpu_offload else world.device)
    weights = model.weights()
    load_quantized(base, quantized, weights, world.device)
    load_weights(source, spec, unquantized(weights, spec, quantized), resize=config.model.resize)
    for name, factor in adapter.factors.items() if adapter else ():
        local_tensor(weights[name]).copy_(factor[local_slices(weights[name])])
    model.eval()
    if sharded:  # FSDP sets itself up in the root's first forward, and the engine encodes before it
        text = Sample(tokens=[0, 0], supervised=[False, False], images=[])
        with torch.no_grad():
            batch = family_of(spec).pack([text], ((1, 1, 1), (0, 0, 0)))
            model(batch.to(world.device), lambda states, _: states)
    return model


def must_be_sharded(config: Config, source: Source, world: World) -> bool:
    """Collective. Whether the model is too large for a rank, on a mesh that can shard it."""
    if world.mesh["shard"].size() == 1 and not config.mesh.cpu_offload:
        return False
    spec = source.description.spec
    itemsize = compute_dtype(config, spec, world.device).itemsize
    packed = linear_weights(spec) if is_quantized(config, source.description) else {}
    sizes = (prod(s) * (0.5 if n in packed else itemsize) for n, s in tensor_shapes(spec).items())
    return not has_room_for(sum(sizes), world)


def has_room_for(weight_bytes: float, world: World) -> bool:
    """Collective. Whether these weights, split by TP alone, leave a quarter of the free memory."""
    return weight_bytes / world.tp <= 0.75 * min(all_gather_objects(free_bytes(world.device)))
