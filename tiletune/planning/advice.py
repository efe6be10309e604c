"""The fastest settings that fit a GPU: sorted by formula, and then proved by simulation."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import product
from typing import NamedTuple

from tiletune.config import Config
from tiletune.errors import UserError
from tiletune.parallel.world import check_mesh
from tiletune.planning.job import Job
from tiletune.planning.simulation import Simulation
from tiletune.planning.workload import samples_per_rank

_ADVISED_RANK = 16
_ATTEMPTS = 3
# What a change must save of a run that fits as it is.
_WORTHWHILE = 0.9


class Advice(NamedTuple):
    overrides: list[str]
    peak_bytes_per_rank: int
    estimated_seconds_per_step: float


def find_faster(job: Job, config: Config, budget: int, first: Simulation) -> Advice | None:
    """For a run that fits. It learns the same."""
    limit = _WORTHWHILE * job.seconds(config)
    faster = (other for other in _layouts(job, config, offload=False) if job.seconds(other) < limit)
    return _fastest(job, config, faster, budget, first, must_find=False)


def find_fit(job: Job, config: Config, budget: int, first: Simulation) -> Advice | None:
    """Only if no layout fits on the GPUs do offload, LoRA and QLoRA compete."""
    lora = replace(config, lora=replace(config.lora, rank=config.lora.rank or _ADVISED_RANK))
    qlora = replace(lora, model=replace(lora.model, quantize="nf4"))
    on_gpus = _layouts(job, config, offload=False)
    others = [
        *_layouts(job, config, offload=True),
        *(other for method in (lora, qlora) for other in _layouts(job, method, offload=False)),
        *_layouts(job, lora, offload=True),
        *_layouts(job, qlora, offload=True),
    ]
    return _fastest(job, config, on_gpus, budget, first) or _fastest(
        job, config, others, budget, first
    )


def _fastest(
    job: Job,
    config: Config,
    candidates: Iterable[Config],
    budget: int,
    first: Simulation,
    must_find: bool = True,
) -> Advice | None:
    def passing(settings: Config) -> float:
        return job.rough_peak(settings) - job.footprint(settings).state_bytes()

    def simulated_share(settings: Config, result: Simulation) -> float:
        return (result.peak_bytes - job.footprint(settings).state_bytes()) / passing(settings)

    left = [c for c in candidates if c != config and job.footprint(c).state_bytes() < budget]
    left.sort(key=lambda other: (round(job.seconds(other), 2), job.rough_peak(other)))
    share = simulated_share(config, first)
    for attempts_left in reversed(range(_ATTEMPTS)):
        likely = [c for c in left if job.footprint(c).state_bytes() + share * passing(c) <= budget]
        if must_find and left and not (likely and attempts_left):
            likely, left = [min(left, key=job.rough_peak)], []  # the last hope
        if not likely:
            return None
        chosen, result = likely[0], job.simulate(likely[0])
        if result.peak_bytes <= budget:
            return Advice(_changes(config, chosen), result.peak_bytes, job.seconds(chosen))
        left, share = [c for c in left if c is not chosen], simulated_share(chosen, result)
    return None


def _layouts(job: Job, config: Config, *, offload: bool) -> Iterator[Config]:
    divisors = [n for n in range(1, job.ranks + 1) if job.ranks % n == 0]
    for tp, replicate, reshards in product(divisors, divisors, (True, False)):
        mesh = replace(config.mesh, tp=tp, replicate=replicate, cpu_offload=offload)
        mesh.reshard_after_forward = reshards
        try:
            check_mesh(mesh, job.spec, job.ranks, job.ranks_per_node)
        except UserError:
            continue
        per_rank = samples_per_rank(config.train.batch_size, job.ranks, tp)
        sizes = {min(2**power, per_rank) for power in range(per_rank.bit_length() + 1)}
        kinds = ("full", *["keep_attention"] * (not config.train.compile), "selective", False)
        for size, redone in product(sorted(sizes), kinds):
            train = replace(config.train, micro_batch_size=size, activation_checkpointing=redone)
            yield replace(config, mesh=mesh, train=train)


def _changes(before: Config, after: Config) -> list[str]:
    return [
        f"{section}.{key}={str(value).lower()}"
        for section in ("lora", "model", "mesh", "train")
        for key, value in vars(getattr(after, section)).items()
        if value != getattr(getattr(before, section), key)
    ]
