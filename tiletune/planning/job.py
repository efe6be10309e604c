"""A model, its rows and its GPUs, on which any settings can be tried."""

from dataclasses import dataclass, field, replace

from checkpoint.source import Description
from checkpoint.spec import ModelSpec
from tiletune.assembly.building import PRECISIONS
from tiletune.assembly.footprint import Footprint, Weights
from tiletune.assembly.lora_plan import plan_lora
from tiletune.config import Config
from tiletune.planning.hardware import Gpu
from tiletune.planning.simulation import Simulation, planned_rounding, simulate, stored_dtype
from tiletune.planning.timing import Step
from tiletune.planning.workload import Workload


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
            held = dtype.itemsize if lora or stored_dtype(self.source) == dtype else 4
            rounded = planned_rounding(config, self.source)
            self._weights[method] = Weights.of(config, self.spec, lora, rounded, held)
        return Footprint(config, self.spec, dtype, self._weights[method], self.ranks)

    def step(self, config: Config) -> Step:
        return Step(self.footprint(config), self.workload.typical, self.ranks_per_node)

    def seconds(self, config: Config) -> float:
        return sum(self.step(config).seconds(self.gpu).values())

    def rough_peak(self, config: Config) -> float:
        samples = self._micro_batch(config) * self._dearest_bytes(config)
        return self.footprint(config).fixed_bytes() + samples

    def with_auto_settled(self, config: Config, gpu_bytes: float) -> Config:
        """As many of the dearest row as the run would put in one micro-batch."""
        fitting = self.footprint(config).room_for_samples(gpu_bytes) // self._dearest_bytes(config)
        size = max(min(int(fitting), self.step(config).samples), 1)
        return replace(config, train=replace(config.train, micro_batch_size=size))

    def simulate(self, config: Config) -> Simulation:
        train = replace(config.train, precision=config.train.precision or self.gpu.precision)
        rows = self.workload.micro_batch(self._micro_batch(config), self.spec.vision.tile_size)
        return simulate(replace(config, train=train), self.source, self.spec, self.ranks, rows)

    def _micro_batch(self, config: Config) -> int:
        return min(int(config.train.micro_batch_size), self.step(config).samples)

    def _dearest_bytes(self, config: Config) -> float:
        row = self.workload.dearest
        return self.footprint(config).sample_bytes(row.tokens, row.canvases)
