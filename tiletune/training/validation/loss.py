"""An objective's figures over a whole dataset."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch

from tiletune.builder.model import ShardedModel
from tiletune.data.batching.micro_batches import RankBatch
from tiletune.distributed.heartbeat import set_stage
from tiletune.distributed.mesh import World
from tiletune.models.common.sample_packing import to_device
from tiletune.training.objectives.loss import Loss
from tiletune.training.train_step import summed_loss


@contextmanager
def evaluating(model: ShardedModel) -> Iterator[None]:
    model.module.eval()
    with torch.no_grad():
        yield
    model.module.train()
    model.release()


def mean_figures(
    model: ShardedModel, loss: Loss, rank_batches: Iterable[RankBatch], world: World, step: int
) -> dict[str, float]:
    """Collective. With them, `samples`: how many they cover. The others are too long, or bad."""
    totals = torch.zeros(len(loss.figures) + 3, dtype=torch.float64, device=world.device)
    with evaluating(model):
        for rank_batch in rank_batches:
            counts = [rank_batch.counts[name] for name in ("samples", "dropped", loss.count)]
            totals[-3:] += totals.new_tensor(counts)
            for micro in rank_batch.micro_batches:
                set_stage(f"step {step}, validation")
                batch, targets = to_device((micro.batch, loss.targets(micro)), world.device)
                totals[:-3] += summed_loss(model, loss, batch, targets)
    *sums, samples, dropped, count = world.sum_over_data(totals)
    figures = {name: float(total / count) for name, total in zip(loss.figures, sums, strict=True)}
    if "accuracy" in figures:  # a pair that is too long counts as wrong
        figures["accuracy"] *= float(samples / (samples + dropped))
    return figures | {"samples": int(samples)}
