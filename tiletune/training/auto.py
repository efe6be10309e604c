"""From a run's model, rows and devices to the tuner that settles its `auto` keys."""

from checkpoint.families.layers import EMBEDDING
from checkpoint.ranks.agreement import all_or_none, from_every_rank
from checkpoint.source import Description, Source
from tiletune.assembly.building import compute_dtype
from tiletune.assembly.lora_plan import LoraPlan
from tiletune.assembly.quantizing import Rounded
from tiletune.config import Config
from tiletune.parallel.world import World, launched_ranks
from tiletune.training.datasets import Split
from tiletune.tuning.device import hardware_of
from tiletune.tuning.footprint import Footprint, Weights
from tiletune.tuning.search import Search, layouts_of
from tiletune.tuning.tuner import Tuner
from tiletune.tuning.workload import Workload, choose_workload, sampled_workload

_SAMPLED_ROWS = 128


def start_tuner(
    config: Config,
    split: Split,
    source: Source,
    target: Description,
    lora: LoraPlan | None,
    rounded: Rounded,
    world: World,
    earlier_budget: int | None = None,
) -> Tuner:
    """Collective, before the model takes any memory."""
    dtype = compute_dtype(config, world.device)
    weights = Weights.of(config, target.spec, lora, rounded, dtype, source.dtypes[EMBEDDING])
    layouts = layouts_of(Footprint.of(config, target.spec, dtype, weights, world.size))
    workload = _workload(split, world) or choose_workload(config, target, None, images=0)
    search = Search(layouts, workload, hardware_of(world.device), launched_ranks()[1])
    return Tuner.start(search, world.device, earlier_budget)


def _workload(split: Split, world: World) -> Workload | None:
    """Rank 0's, so that a read which fails on one rank cannot set the ranks apart."""
    workload = None
    with all_or_none():
        if world.rank == 0:
            rows = split.order.samples
            workload = sampled_workload(split.dataset, rows, split.processor, _SAMPLED_ROWS)
    return from_every_rank(workload)[0]
