"""train.micro_batch_size=auto: how much a micro-batch may hold on this run's devices."""

import os

import torch

from checkpoint.families.layers import EMBEDDING, HEAD
from checkpoint.ranks.agreement import from_every_rank
from tiletune.batching.spread import Capacity
from tiletune.parallel.world import launched_ranks
from tiletune.training.building import ShardedModel
from tiletune.training.footprint import Footprint, Weights
from tiletune.training.run import Run


def micro_batch_limit(run: Run, model: ShardedModel) -> int | Capacity:
    """Collective. By the smallest device's size, not by what is free, so that a resume is exact."""
    config, spec = run.config, run.target.spec
    if isinstance(config.train.micro_batch_size, int):
        return config.train.micro_batch_size
    held = model.weights[EMBEDDING if spec.tied_head else HEAD].element_size()
    weights = Weights.of(config, spec, run.lora, run.rounded, held)
    footprint = Footprint(config, spec, weights, model.compute_dtype, run.world.size)
    smallest = min(from_every_rank(device_bytes(run.world.device)))
    return Capacity(footprint.room_for_samples(smallest), footprint.sample_bytes)


def device_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    # Half is left to the data workers, the saves and other programs.
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // (2 * launched_ranks()[1])
