"""How much a micro-batch may hold on this run's devices."""

import os

import torch

from checkpoint.families.layers import EMBEDDING, HEAD
from checkpoint.ranks.agreement import from_every_rank
from tiletune.assembly.building import ShardedModel
from tiletune.assembly.footprint import Footprint, Weights
from tiletune.assembly.lora_plan import LoraPlan
from tiletune.assembly.quantizing import Rounded
from tiletune.batching.bundles import Capacity
from tiletune.config import Config
from tiletune.parallel.world import World, launched_ranks


def micro_batch_limit(
    config: Config, model: ShardedModel, world: World, lora: LoraPlan | None, rounded: Rounded
) -> int | Capacity:
    """Collective. By the smallest device's size, not by what is free, so that a resume is exact."""
    spec, size = model.module.spec, config.train.micro_batch_size
    held = model.weights[EMBEDDING if spec.tied_head else HEAD].element_size()
    weights = Weights.of(config, spec, lora, rounded, held)
    footprint = Footprint(config, spec, model.compute_dtype, weights, world.size)
    if isinstance(size, int):
        # An encoder that keeps nothing for backward frees no room by running less often.
        keeps = any(name.startswith("encoder.") for name in model.trainable)
        return Capacity(footprint.sample_bytes, rows=size) if keeps else size
    smallest = min(from_every_rank(device_bytes(world.device)))
    return Capacity(footprint.sample_bytes, footprint.room_for_samples(smallest))


def device_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    # Half is left to the data workers, the saves and other programs.
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // (2 * launched_ranks()[1])
