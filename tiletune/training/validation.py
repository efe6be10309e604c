"""The token-mean loss over a whole dataset."""

from collections.abc import Callable, Iterable

import torch

from tiletune.batching.loader import Share
from tiletune.parallel.parallelize import reshard
from tiletune.parallel.world import World
from tiletune.training.building import ShardedModel
from tiletune.training.step import summed_loss


def mean_loss(
    model: ShardedModel, shares: Iterable[Share], world: World, on_progress: Callable[[], None]
) -> tuple[float, list[str]]:
    """Collective. The loss, and this rank's bad rows, which it leaves out."""
    totals = torch.zeros(2, dtype=torch.float64, device=world.device)
    problems = []
    model.module.eval()
    with torch.no_grad():
        for share in shares:
            problems += share.problems
            totals[1] += share.counts["supervised_tokens"]
            for micro in share.micro_batches:
                totals[0] += summed_loss(model, micro, world.device)
                on_progress()
    model.module.train()
    reshard(model.module)
    loss, tokens = world.sum_over_data(totals)
    return float(loss / tokens), problems
