"""The fastest settings that fit a GPU, by the models of memory and time that `auto` uses."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import product
from typing import NamedTuple

import torch

from checkpoint.quantization.load import linear_weights
from checkpoint.quantization.nf4 import NF4, nf4_of
from checkpoint.source import Description
from checkpoint.spec import ModelSpec
from tiletune.autotune.hardware import Gpu
from tiletune.autotune.memory import MemoryModel, Weights
from tiletune.autotune.step_config import StepConfig
from tiletune.autotune.step_time import StepTime
from tiletune.autotune.tuner import Search, layouts_of
from tiletune.autotune.workload import RowCost, Workload
from tiletune.builder.lora import plan_lora
from tiletune.builder.model import PRECISIONS
from tiletune.builder.quantize import QuantPlan, is_quantized
from tiletune.config.schema import Config
from tiletune.distributed.mesh import check_mesh
from tiletune.errors import UserError
from tiletune.models.registry import family_of

_ADVISED_RANK = 16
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

    def memory(self, config: Config) -> MemoryModel:
        dtype = PRECISIONS[config.train.precision or self.gpu.precision]
        method = config.lora.rank, config.model.quantize
        if method not in self._weights:
            lora = plan_lora(config, self.spec, self.source.spec)
            quantized, stored = planned_quantization(config, self.source), stored_dtype(self.source)
            self._weights[method] = Weights.of(config, self.spec, lora, quantized, dtype, stored)
        return MemoryModel.of(config, self.spec, dtype, self._weights[method], self.ranks)

    def setting(self, config: Config, budget: float) -> StepConfig:
        """As a run would choose it."""
        layouts = layouts_of(self.memory(config))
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

    def peak(self, setting: StepConfig) -> Counter[str]:
        """Bytes of one GPU by kind, at the fullest moment."""
        fullest, workload = self.fullest(setting)
        activations = _activation_bytes(fullest, workload.costliest)
        sizes = setting.memory.fixed_by_kind() | {"activations": activations}
        sizes["cuda_graphs"] = activations if setting.cuda_graphs else 0
        return +Counter({kind: int(size) for kind, size in sizes.items()})


def stored_dtype(description: Description) -> torch.dtype:
    config = description.assets.settings("config.json")
    dtype: torch.dtype = getattr(
        torch, config.get("dtype") or config.get("torch_dtype") or "bfloat16"
    )
    return dtype


def planned_quantization(config: Config, source: Description) -> QuantPlan:
    """By config.json alone, where a run asks the source's weights."""
    if not is_quantized(config, source):
        return {}
    spec, family = source.spec, family_of(source.spec)
    stated = source.assets.settings("config.json").get("quantization_config") or {}
    skipped = [f".{module}." for module in stated.get("llm_int8_skip_modules") or ()]
    keys = {n: f".{family.file_key(n)} .{family.module_key(n)}" for n in linear_weights(spec)}
    packing = NF4 if stated else nf4_of(stored_dtype(source))
    return {name: packing for name, key in keys.items() if not any(part in key for part in skipped)}


def _for_row(setting: StepConfig, row: RowCost) -> StepConfig:
    """With as many of it as the run would put in one micro-batch, and their checkpointing."""
    each, size = setting.memory.bytes_of(row), setting.micro_batch_size
    if setting.config.train.micro_batch_size == "auto":
        size = max(min(int(setting.room / each), size), 1)
    return replace(setting, memory=setting.memory_for(size * each), micro_batch_size=size)


def _activation_bytes(setting: StepConfig, row: RowCost) -> float:
    return setting.micro_batch_size * setting.memory.bytes_of(row)


class Advice(NamedTuple):
    overrides: list[str]
    peak_bytes_per_rank: int
    estimated_seconds_per_step: float


def find_faster(job: Job, config: Config, budget: int) -> Advice | None:
    """For a run that fits. The advice does not change what it learns."""
    found = _fastest(job, config, _layouts(job, config, offload=False), budget)
    limit = _WORTHWHILE * job.seconds(job.setting(config, budget))
    return found if found and found.estimated_seconds_per_step < limit else None


def find_fit(job: Job, config: Config, budget: int) -> Advice | None:
    """Offload, LoRA and QLoRA are considered only if no mesh fits without them."""
    lora = replace(config, lora=replace(config.lora, rank=config.lora.rank or _ADVISED_RANK))
    qlora = replace(lora, model=replace(lora.model, quantize="nf4"))
    methods = product((config, lora, qlora), (False, True))
    others = (c for method, offload in methods for c in _layouts(job, method, offload=offload))
    on_gpus = _fastest(job, config, _layouts(job, config, offload=False), budget)
    return on_gpus or _fastest(job, config, others, budget)


def _fastest(job: Job, config: Config, candidates: Iterable[Config], budget: int) -> Advice | None:
    fitting = []
    for other in (c for c in candidates if job.memory(c).fixed_bytes() < budget):
        if (peak := job.peak(setting := job.setting(other, budget)).total()) <= budget:
            fitting.append(Advice(_changes(config, other), peak, job.seconds(setting)))
    return min(fitting, key=lambda advice: (round(advice[2], 2), advice[1]), default=None)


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
