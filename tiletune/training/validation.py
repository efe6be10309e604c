"""The token-mean loss over a whole dataset."""

from collections.abc import Iterable

import torch

from checkpoint.ranks.pulse import begin
from tiletune.batching.loader import Share
from tiletune.parallel.parallelize import reshard
from tiletune.parallel.world import World
from tiletune.training.building import ShardedModel
from tiletune.training.step import summed_loss


@torch.no_grad()
def mean_loss(model: ShardedModel, shares: Iterable[Share], world: World, step: int) -> float:
    """Collective."""
    totals = torch.zeros(2, dtype=torch.float64, device=world.device)
    model.module.eval()
    for share in shares:
        totals[1] += share.counts["supervised_tokens"]
        for micro in share.micro_batches:
            begin(f"step {step}, validation")
            totals[0] += summed_loss(model, micro, world.device)
    model.module.train()
    reshard(model.module)
    loss, tokens = world.sum_over_data(totals)
    return float(loss / tokens)
