"""Validation loss, exact match and ANLS of a sharded model."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace

import torch
from torch.distributed.fsdp import FSDPModule

from tiletune.autotune.device import free_bytes
from tiletune.builder.model import ShardedModel
from tiletune.data.batching.micro_batches import RankBatch
from tiletune.distributed.collectives import all_gather_objects
from tiletune.distributed.heartbeat import set_stage
from tiletune.distributed.mesh import World
from tiletune.distributed.parallelize import gathered
from tiletune.inference.custom_metric import overall_scores
from tiletune.inference.dataloader import RowRunner
from tiletune.inference.engine import Engine
from tiletune.inference.evaluate.scorer import Scorer, Tally
from tiletune.inference.scheduler import limits_for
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
    can_gather = is_sharded and _has_room_to_gather(model, world)
    with evaluating(model), gathered(model.module, config, world) if can_gather else nullcontext():
        limits = limits_for(config, model.module, world.device, len(rows))
        limits, lockstep = replace(limits, cuda_graphs=limits.cuda_graphs and not is_sharded), None
        if is_sharded and not can_gather:
            # Each token gathers the weights, so the ranks that shard them run the same rows.
            limits, lockstep = replace(limits, steps_per_sync=1), world.mesh["shard"].get_group()
        engine = Engine(
            model.module, split.processor, limits, world.device, run.display.say, lockstep=lockstep
        )
        ranks_per_model = world.tp * (lockstep.size() if lockstep else 1)
        for outcomes in RowRunner(scorer, engine, config, world, ranks_per_model).run(rows):
            tallies += outcomes.values()
            check_in()
    return overall_scores(list(Tally.merged(tallies).replies.values()), run.metric)


def _has_room_to_gather(model: ShardedModel, world: World) -> bool:
    """Collective. Whether the unsharded weights leave a quarter of the free memory for decoding."""
    itemsize = model.compute_dtype.itemsize
    whole = sum(w.numel() * min(w.element_size(), itemsize) for w in model.weights.values())
    return whole / world.tp <= 0.75 * min(all_gather_objects(free_bytes(world.device)))
