"""An objective's figures over a whole dataset."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch

from checkpoint.ranks.pulse import begin
from tiletune.assembly.building import ShardedModel
from tiletune.batching.loader import Share
from tiletune.parallel.world import World
from tiletune.training.objectives.loss import Loss
from tiletune.training.stepping.arithmetic import summed_loss


@contextmanager
def evaluating(model: ShardedModel) -> Iterator[None]:
    model.module.eval()
    with torch.no_grad():
        yield
    model.module.train()
    model.release()


def mean_figures(
    model: ShardedModel, loss: Loss, shares: Iterable[Share], world: World, step: int
) -> dict[str, float]:
    """Collective."""
    totals = torch.zeros(len(loss.figures) + 1, dtype=torch.float64, device=world.device)
    with evaluating(model):
        for share in shares:
            totals[-1] += share.counts[loss.count]
            for micro in share.micro_batches:
                begin(f"step {step}, validation")
                totals[:-1] += summed_loss(model, micro, world.device, loss)
    totals = world.sum_over_data(totals)
    return dict(zip(loss.figures, (totals[:-1] / totals[-1]).tolist(), strict=True))
