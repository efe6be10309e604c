"""The fastest settings that fit a GPU: ranked by formula, and then confirmed by simulation."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import product
from math import inf
from typing import NamedTuple

from checkpoint.source import Description
from checkpoint.spec import ModelSpec
from tiletune.autotune.hardware import Gpu
from tiletune.autotune.memory import MemoryModel, Weights
from tiletune.autotune.search import Search, layouts_of
from tiletune.autotune.step_config import StepConfig
from tiletune.autotune.step_time import StepTime
from tiletune.autotune.workload import RowCost, Workload
from tiletune.builder.lora import plan_lora
from tiletune.builder.model import PRECISIONS
from tiletune.config.schema import Config
from tiletune.distributed.mesh import check_mesh
from tiletune.errors import UserError
from tiletune.tools.plan.simulation import Simulation, planned_quantization, simulate, stored_dtype

_ADVISED_RANK = 16
_ATTEMPTS = 3
# What a change must save of a run that fits as it is.
_WORTHWHILE = 0.9


@dataclass(frozen=True)
class Job:
    source: Description
    spec: ModelSpec
    workload: Workload
    ranks: int
    ranks_per_node: int
    gpu: Gpu
    _weights: dict[object, Weights] = field(default_factory=dict)

    def footprint(self, config: Config) -> MemoryModel:
        dtype = PRECISIONS[config.train.precision or self.gpu.precision]
        method = config.lora.rank, config.model.quantize
        if method not in self._weights:
            lora = plan_lora(config, self.spec, self.source.spec)
            quantized, stored = planned_quantization(config, self.source), stored_dtype(self.source)
            self._weights[method] = Weights.of(config, self.spec, lora, quantized, dtype, stored)
        return MemoryModel.of(config, self.spec, dtype, self._weights[method], self.ranks)

    def setting(self, config: Config, budget: float) -> StepConfig:
        """As a run would choose it."""
        layouts = layouts_of(self.footprint(config))
        return Search(layouts, self.workload, self.gpu, self.ranks_per_node).fastest(budget)

    def step(self, setting: StepConfig) -> StepTime:
        return StepTime(setting, self.workload.work, self.ranks_per_node)

    def seconds(self, setting: StepConfig) -> float:
        return self.step(setting).total_seconds(self.gpu)

    def fullest(self, setting: StepConfig) -> tuple[StepConfig, Workload]:
        """The micro-batch with the most memory: so many copies of the workload's dearest row.

        That need not be the dearest of all, for which `auto` may recompute more.
        """
        workloads = self.workload, self.workload.without_outliers()
        pairs = [(_for_row(setting, workload.costliest), workload) for workload in workloads]
        return max(pairs, key=lambda pair: _activation_bytes(pair[0], pair[1].costliest))

    def rough_peak(self, setting: StepConfig) -> float:
        fullest, workload = self.fullest(setting)
        copies = 2 if setting.cuda_graphs else 1
        return setting.footprint.fixed_bytes() + copies * _activation_bytes(
            fullest, workload.costliest
        )

    def simulate(self, setting: StepConfig) -> Simulation:
        fullest, workload = self.fullest(setting)
        rows = workload.micro_batch(fullest.micro_batch_size, self.spec.vision.tile_size)
        return simulate(fullest, self.source, rows)


def _for_row(setting: StepConfig, row: RowCost) -> StepConfig:
    """With as many of it as the run would put in one micro-batch, and their checkpointing."""
    each, size = setting.footprint.bytes_of(row), setting.micro_batch_size
    if setting.config.train.micro_batch_size == "auto":
        size = max(min(int(setting.room / each), size), 1)
    return replace(setting, footprint=setting.footprint_for(size * each), micro_batch_size=size)


def _activation_bytes(setting: StepConfig, row: RowCost) -> float:
    return setting.micro_batch_size * setting.footprint.bytes_of(row)


class Advice(NamedTuple):
    overrides: list[str]
    peak_bytes_per_rank: int
    estimated_seconds_per_step: float


def find_faster(job: Job, config: Config, budget: int, first: Simulation) -> Advice | None:
    """For a run that fits. It learns the same."""
    limit = _WORTHWHILE * job.seconds(job.setting(config, budget))
    others = _layouts(job, config, offload=False)
    return _fastest(job, config, others, budget, first, seconds_to_beat=limit)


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
    seconds_to_beat: float = inf,
) -> Advice | None:
    def passing(setting: StepConfig) -> float:
        return job.rough_peak(setting) - setting.footprint.state_bytes()

    def simulated_share(setting: StepConfig, result: Simulation) -> float:
        return (result.peak_bytes - setting.footprint.state_bytes()) / passing(setting)

    possible = (c for c in candidates if c != config and job.footprint(c).state_bytes() < budget)
    left = [(other, job.setting(other, budget)) for other in possible]
    left = [pair for pair in left if job.seconds(pair[1]) < seconds_to_beat]
    left.sort(key=lambda pair: (round(job.seconds(pair[1]), 2), job.rough_peak(pair[1])))
    share = simulated_share(job.setting(config, budget), first)
    for attempts_left in reversed(range(_ATTEMPTS)):
        likely = [p for p in left if p[1].footprint.state_bytes() + share * passing(p[1]) <= budget]
        if seconds_to_beat == inf and left and not (likely and attempts_left):
            last_hope = min(left, key=lambda pair: job.rough_peak(pair[1]))
            likely, left = [last_hope], []
        if not likely:
            return None
        (chosen, setting), result = likely[0], job.simulate(likely[0][1])
        if result.peak_bytes <= budget:
            return Advice(_changes(config, chosen), result.peak_bytes, job.seconds(setting))
        left, share = [p for p in left if p[0] is not chosen], simulated_share(setting, result)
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
        train = replace(config.train, micro_batch_size="auto", activation_checkpointing="auto")
        yield replace(config, mesh=mesh, train=train)


def _changes(before: Config, after: Config) -> list[str]:
    return [
        f"{section}.{key}={str(value).lower()}"
        for section in ("lora", "model", "mesh", "train")
        for key, value in vars(getattr(after, section)).items()
        if value != getattr(getattr(before, section), key)
    ]
