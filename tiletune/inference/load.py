"""A model for inference: whole on each rank, or split over a TP group."""

import torch

from checkpoint.keys import EMBEDDING
from checkpoint.load import load_weights
from checkpoint.quantization.nf4 import QuantConfig
from checkpoint.source import Source
from checkpoint.spec import ModelSpec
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
from tiletune.distributed.heartbeat import set_stage
from tiletune.distributed.mesh import World
from tiletune.distributed.shards import local_slices, local_tensor
from tiletune.distributed.tensor_parallel import apply_tensor_parallel
from tiletune.models.common.lora import add_adapters
from tiletune.models.common.model import Model
from tiletune.models.registry import family_of


def load_for_inference(config: Config, source: Source, spec: ModelSpec, world: World) -> Model:
    """No FSDP, so ranks that hold different samples never wait for each other."""
    set_stage("loading the weights")
    base, adapter, quantized = source, None, dict[str, QuantConfig]()
    if is_four_bit := is_quantized(config, source.description):
        # An adapter stays beside the quantized weights, as it was trained.
        base, adapter, source = open_unmerged(config)
        geometry = spec.vision.tile_size, spec.vision.max_tiles
        spec = source.description.spec.resized(*geometry, spec.numerics)
        quantized |= plan_quantization(config, base, adapter.whole if adapter else ())
    dtype = compute_dtype(config, world.device)
    with torch.device("meta"):
        model = family_of(spec).build()
        add_adapters(model, adapter.layers if adapter else {}, dropout=0)
        quantize_layers(model.to(dtype), quantized, world.tp)
        if is_four_bit:
            keep_embedding_on_host(model, source.dtypes[EMBEDDING], dtype)
    model.requires_grad_(False)
    if world.tp > 1:
        apply_tensor_parallel(model, world.mesh["tp"])
    model.allocate(world.device)
    weights = model.weights()
    load_quantized(base, quantized, weights, world.device)
    load_weights(source, spec, unquantized(weights, spec, quantized), resize=config.model.resize)
    for name, factor in adapter.factors.items() if adapter else ():
        local_tensor(weights[name]).copy_(factor[local_slices(weights[name])])
    return model.eval()
