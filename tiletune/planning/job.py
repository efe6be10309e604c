"""A model, its rows and its GPUs, on which any settings can be tried."""

from dataclasses import dataclass, field, replace

from checkpoint.source import Description
from checkpoint.spec import ModelSpec
from tiletune.assembly.building import PRECISIONS
from tiletune.assembly.lora_plan import plan_lora
from tiletune.config import Config
from tiletune.planning.simulation import Simulation, planned_rounding, simulate, stored_dtype
from tiletune.tuning.footprint import Footprint, Weights
from tiletune.tuning.hardware import Gpu
from tiletune.tuning.search import Search, layouts_of
from tiletune.tuning.setting import Setting
from tiletune.tuning.timing import Step
from tiletune.tuning.workload import Row, Workload


@dataclass(frozen=True)
class Job:
    source: Description
    spec: ModelSpec
    workload: Workload
    ranks: int
    ranks_per_node: int
    gpu: Gpu
    _weights: dict[object, Weights] = field(default_factory=dict)

    def footprint(self, config: Config) -> Footprint:
        dtype = PRECISIONS[config.train.precision or self.gpu.precision]
        method = config.lora.rank, config.model.quantize
        if method not in self._weights:
            lora = plan_lora(config, self.spec, self.source.spec)
            rounded, stored = planned_rounding(config, self.source), stored_dtype(self.source)
            self._weights[method] = Weights.of(config, self.spec, lora, rounded, dtype, stored)
        return Footprint.of(config, self.spec, dtype, self._weights[method], self.ranks)

    def setting(self, config: Config, budget: float) -> Setting:
        """As a run would choose it."""
        layouts = layouts_of(self.footprint(config))
        return Search(layouts, self.workload, self.gpu, self.ranks_per_node).fastest(budget)

    def step(self, setting: Setting) -> Step:
        return Step(setting, self.workload.work, self.ranks_per_node)

    def seconds(self, setting: Setting) -> float:
        return self.step(setting).total_seconds(self.gpu)

    def fullest(self, setting: Setting) -> tuple[Setting, Workload]:
        """The micro-batch with the most memory: so many copies of the workload's dearest row.

        That need not be the dearest of all, for which `auto` may recompute more.
        """
        workloads = self.workload, self.workload.without_outliers()
        pairs = [(_for_row(setting, workload.dearest), workload) for workload in workloads]
        return max(pairs, key=lambda pair: _activation_bytes(pair[0], pair[1].dearest))

    def rough_peak(self, setting: Setting) -> float:
        fullest, workload = self.fullest(setting)
        copies = 2 if setting.cuda_graphs else 1
        return setting.footprint.fixed_bytes() + copies * _activation_bytes(
            fullest, workload.dearest
        )

    def simulate(self, setting: Setting) -> Simulation:
        fullest, workload = self.fullest(setting)
        rows = workload.micro_batch(fullest.micro_batch_size, self.spec.vision.tile_size)
        return simulate(fullest, self.source, rows)


def _for_row(setting: Setting, row: Row) -> Setting:
    """With as many of it as the run would put in one micro-batch, and their checkpointing."""
    each, size = setting.footprint.bytes_of(row), setting.micro_batch_size
    if setting.config.train.micro_batch_size == "auto":
        size = max(min(int(setting.room / each), size), 1)
    return replace(setting, footprint=setting.footprint_for(size * each), micro_batch_size=size)


def _activation_bytes(setting: Setting, row: Row) -> float:
    return setting.micro_batch_size * setting.footprint.bytes_of(row)
