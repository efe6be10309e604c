"""Validation loss, exact match and ANLS of a sharded model."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch.distributed.fsdp import FSDPModule

from tiletune.builder.model import ShardedModel
from tiletune.data.batching.micro_batches import RankBatch
from tiletune.distributed.heartbeat import set_stage
from tiletune.distributed.mesh import World
from tiletune.distributed.parallelize import gathered
from tiletune.inference.custom_metric import overall_scores
from tiletune.inference.dataloader import RowRunner
from tiletune.inference.evaluate.scorer import Scorer, Tally
from tiletune.inference.load import has_room_for
from tiletune.models.common.sample_packing import to_device
from tiletune.training.datasets import Split
from tiletune.training.objectives.loss import Loss
from tiletune.training.run import Run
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
    """Collective. The loss's metrics, and `samples`: how many were neither too long nor bad."""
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


def reply_scores(
    run: Run, model: ShardedModel, split: Split, check_in: Callable[[], None]
) -> dict[str, float]:
    """Collective. Generates and scores as `eval` does. All ranks call `check_in` now and then."""
    config, world = run.config, run.world
    rows = split.dataset.distinct(split.order.samples.tolist())
    scorer = Scorer(split.dataset, split.processor, config, computes_loss=False)
    tallies: list[Tally] = []
    is_sharded = isinstance(model.module, FSDPModule)
    can_gather = is_sharded and has_room_for(_gathered_bytes(model), world)
    with evaluating(model), gathered(model.module, config, world) if can_gather else nullcontext():
        runner = RowRunner.of(
            scorer, model.module, len(rows), config, world, run.display.say, is_gathered=can_gather
        )
        for outcomes in runner.run(rows):
            tallies += outcomes.values()
            check_in()
    return overall_scores(list(Tally.merged(tallies).replies.values()), run.metric)


def _gathered_bytes(model: ShardedModel) -> int:
    itemsize = model.compute_dtype.itemsize
    return sum(w.numel() * min(w.element_size(), itemsize) for w in model.weights.values())
