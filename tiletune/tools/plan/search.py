"""The fastest settings that fit a GPU, by the models of memory and time that `auto` uses."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import product
from typing import NamedTuple, cast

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
from tiletune.builder.model import chosen_dtype
from tiletune.builder.quantize import QuantPlan, is_quantized
from tiletune.config.schema import Config
from tiletune.distributed.mesh import check_mesh
from tiletune.errors import UserError
from tiletune.models.registry import family_of

_ADVISED_RANK = 16
# Advise a change to a run that already fits only if it cuts the step time to this fraction.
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
        dtype = chosen_dtype(config, self.spec, self.gpu.precision)
        method = config.lora.rank, config.model.quantize
        if method not in self._weights:
            lora = plan_lora(config, self.spec, self.source.spec)
            quantized, stored = planned_quantization(config, self.source), stored_dtype(self.source)
            self._weights[method] = Weights.of(config, self.spec, lora, quantized, dtype, stored)
        return MemoryModel.of(config, self.spec, dtype, self._weights[method], self.ranks)

    def step_config(self, config: Config, budget: float) -> StepConfig:
        """The step config that a run would choose."""
        layouts = layouts_of(self.memory(config))
        return Search(layouts, self.workload, self.gpu, self.ranks_per_node).fastest(budget)

    def step(self, step_config: StepConfig) -> StepTime:
        return StepTime(step_config, self.workload.work, self.ranks_per_node)

    def seconds(self, step_config: StepConfig) -> float:
        return self.step(step_config).total_seconds(self.gpu)

    def fullest(self, step_config: StepConfig) -> tuple[StepConfig, Workload]:
        """The micro-batch that takes the most memory, as copies of the workload's costliest row.

        An outlier may take less than a large typical row, since `auto` recomputes more for it.
        """
        workloads = self.workload, self.workload.without_outliers()
        pairs = [(_for_row(step_config, workload.costliest), workload) for workload in workloads]
        return max(pairs, key=lambda pair: _activation_bytes(pair[0], pair[1].costliest))

    def peak(self, step_config: StepConfig) -> Counter[str]:
        """One GPU's peak bytes, by kind."""
        fullest, workload = self.fullest(step_config)
        activations = _activation_bytes(fullest, workload.costliest)
        sizes = step_config.memory.fixed_by_kind() | {"activations": activations}
        sizes["cuda_graphs"] = activations if step_config.cuda_graphs else 0
        return +Counter({kind: int(size) for kind, size in sizes.items()})


def stored_dtype(description: Description) -> torch.dtype:
    config = description.assets.settings("config.json")
    name = config.get("dtype") or config.get("torch_dtype") or "bfloat16"
    return cast(torch.dtype, getattr(torch, name))


def planned_quantization(config: Config, source: Description) -> QuantPlan:
    """Like `plan_quantization`, but from config.json alone, without the weights."""
    if not is_quantized(config, source):
        return {}
    spec, family = source.spec, family_of(source.spec)
    stated = source.assets.settings("config.json").get("quantization_config") or {}
    skipped = [f".{module}." for module in stated.get("llm_int8_skip_modules") or ()]
    keys = {n: f".{family.file_key(n)} .{family.module_key(n)}" for n in linear_weights(spec)}
    packing = NF4 if stated else nf4_of(stored_dtype(source))
    return {name: packing for name, key in keys.items() if not any(part in key for part in skipped)}


def _for_row(step_config: StepConfig, row: RowCost) -> StepConfig:
    """The micro-batch size and the checkpointing that a run would use for copies of `row`."""
    each, size = step_config.memory.bytes_of(row), step_config.micro_batch_size
    if step_config.config.train.micro_batch_size == "auto":
        size = max(min(int(step_config.room / each), size), 1)
    return replace(step_config, memory=step_config.memory_for(size * each), micro_batch_size=size)


def _activation_bytes(step_config: StepConfig, row: RowCost) -> float:
    return step_config.micro_batch_size * step_config.memory.bytes_of(row)


class Advice(NamedTuple):
    overrides: list[str]
    peak_bytes_per_rank: int
    estimated_seconds_per_step: float


def find_faster(job: Job, config: Config, budget: int) -> Advice | None:
    """Faster keys for a run that already fits. They do not change what it learns."""
    found = _fastest(job, config, _layouts(job, config, offload=False), budget)
    limit = _WORTHWHILE * job.seconds(job.step_config(config, budget))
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
        if (peak := job.peak(step_config := job.step_config(other, budget)).total()) <= budget:
            fitting.append(Advice(_changes(config, other), peak, job.seconds(step_config)))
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
