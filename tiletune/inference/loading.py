"""A model for inference: whole on each rank, or split over a TP group."""

import torch

from checkpoint.loading import load_weights
from checkpoint.ranks.pulse import begin
from checkpoint.source import Source
from checkpoint.spec import ModelSpec
from tiletune.config import Config
from tiletune.families import architecture_of
from tiletune.model.whole import Model
from tiletune.parallel.tensor_parallel import apply_tensor_parallel
from tiletune.parallel.world import World
from tiletune.training.building import compute_dtype


def load_for_inference(config: Config, source: Source, spec: ModelSpec, world: World) -> Model:
    """No FSDP, so ranks that hold different samples never wait for each other."""
    begin("loading the weights")
    with torch.device("meta"):
        model = (
            architecture_of(spec)
            .build()
            .to(compute_dtype(config, world.device))
            .requires_grad_(False)
        )
    if world.tp > 1:
        apply_tensor_parallel(model, world.mesh["tp"])
    weights = model.to_empty(device=world.device).weights()
    load_weights(source, spec, weights, resize=config.model.resize)
    return model.eval()
