"""Finds the fastest step config that fits the memory, and a leaner one if memory runs out."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise, product
from math import comb, sqrt
from statistics import fmean

import torch

from tiletune.autotune.device import free_bytes, worker_count
from tiletune.autotune.hardware import Gpu
from tiletune.autotune.memory import MemoryModel
from tiletune.autotune.step_config import EAGER_PADDING, GRAPH_PADDING, StepConfig
from tiletune.autotune.step_time import StepTime
from tiletune.autotune.workload import Workload, samples_per_rank
from tiletune.config.schema import Mode
from tiletune.data.batching.micro_batches import MicroBatch
from tiletune.distributed.activation_checkpoint import MODES, Checkpointing
from tiletune.distributed.collectives import all_gather_objects
from tiletune.errors import count
from tiletune.models.common.attention import suits_flash_attention
from tiletune.models.registry import family_of

_ENCODER_MIXES, _DECODER_MIXES = 4, 2  # steps in which the search moves layers between two modes
_MOST_IMAGE_MIXES = 10  # combinations of image kinds in a micro-batch. Each needs its own graphs
_LEAST_GRAPH_GAIN = 1.05  # the speedup that repays capturing CUDA graphs
_LEANER = 0.7  # after running out of memory, the fraction of the activations to try next
_DRIFT = 1.02  # how far free memory may drift between launches, within the formula's margin


@dataclass(frozen=True)
class Search:
    layouts: Sequence[MemoryModel]  # see `layouts_of`
    workload: Workload
    gpu: Gpu
    ranks_per_node: int

    def fastest(self, budget: float) -> StepConfig:
        """The fastest within `budget` bytes of device memory. If none fits, the leanest."""
        fitting = list(filter(self._fits, self._candidates(budget)))
        return min(fitting, key=self._cost) if fitting else self._leanest(budget)

    def _cost(self, step_config: StepConfig) -> float:
        step_time = StepTime(step_config, self.workload.work, self.ranks_per_node)
        penalty = _LEAST_GRAPH_GAIN if step_config.cuda_graphs else 1
        return step_time.total_seconds(self.gpu) * penalty

    def _candidates(self, budget: float) -> Iterator[StepConfig]:
        for layout in self.layouts:
            room = budget - layout.fixed_bytes()
            for memory in self._checkpointings(layout) if room > 0 else ():
                eager = room / self._padded_share(memory, EAGER_PADDING)
                yield self._step_config(memory, eager, cuda_graphs=False)
                # The CUDA graphs' pool holds one micro-batch, and eager passes need as much again.
                half = room / 2 / self._padded_share(memory, GRAPH_PADDING)
                graphed = self._step_config(memory, half, cuda_graphs=True)
                if self._can_capture(graphed):
                    yield graphed

    def _padded_share(self, memory: MemoryModel, padding: float) -> float:
        """The factor by which padding may grow activations. Text costs more bytes per FLOP."""
        work, row = self.workload.work, self.workload.typical[-1]
        text_growth = min(padding * work.forward_flops / work.decoder_matmuls, 1)
        text_share = memory.sample_bytes(row.tokens, ()) / memory.bytes_of(row)
        return 1 + padding + text_growth * text_share

    def _step_config(self, memory: MemoryModel, room: float, cuda_graphs: bool) -> StepConfig:
        config = memory.config
        most = samples_per_rank(config.train.batch_size, memory.ranks, config.mesh.tp)
        size = config.train.micro_batch_size
        if not isinstance(size, int):
            # Leave one standard deviation of margin, so that most steps fit, not just the mean one.
            each = [memory.bytes_of(row) for row in self.workload.typical]
            mean = fmean(each)
            deviation = sqrt(fmean((own - mean) ** 2 for own in each))
            size = max(int((room - deviation * sqrt(min(room / mean, most))) / mean), 1)
        row_flops = self.workload.work.forward_flops
        return StepConfig(memory, room, min(size, most), cuda_graphs, row_flops)

    def _fits(self, step_config: StepConfig) -> bool:
        is_auto = step_config.config.train.micro_batch_size == "auto"
        rows, memory = 1 if is_auto else step_config.micro_batch_size, step_config.memory
        if rows * memory.bytes_of(self.workload.typical[-1]) > step_config.room:
            return False
        if not step_config.cuda_graphs:
            return True
        # The graphs' pool must not take the memory that a rare, large row needs.
        costliest = self.workload.costliest
        memory = step_config.memory_for(memory.bytes_of(costliest))
        return memory.bytes_of(costliest) <= step_config.room

    def _leanest(self, budget: float) -> StepConfig:
        """For when nothing fits. The memory formula errs high, so this may still run."""
        layout = min(self.layouts, key=MemoryModel.fixed_bytes)
        *_, memory = self._checkpointings(layout)
        room = max(budget - layout.fixed_bytes(), 0)
        return self._step_config(memory, room, cuda_graphs=False)

    def _checkpointings(self, layout: MemoryModel) -> Iterator[MemoryModel]:
        """The activation checkpointing options to try, with the leanest last."""
        train, given = layout.config.train, layout.checkpointing
        if train.activation_checkpointing != "auto":
            yield layout
            return
        # keep_attention intercepts single ops, which torch.compile hides.
        modes = [mode for mode in MODES if not (train.compile and mode == "keep_attention")]
        encoders = _mixes(modes, len(given.encoder), _ENCODER_MIXES)
        for encoder, decoder in product(
            encoders if layout.encoder_trains else [given.encoder],
            _mixes(modes, len(given.decoder), _DECODER_MIXES),
        ):
            yield replace(layout, checkpointing=replace(given, encoder=encoder, decoder=decoder))

    def _can_capture(self, step_config: StepConfig) -> bool:
        memory = step_config.memory
        # Only varlen attention takes the sequences' lengths from a tensor.
        suits = suits_flash_attention(memory.dtype, memory.spec.text.head_dim)
        if not (suits and self.gpu.has_flash_attention) or memory.uses_fsdp:
            return False
        kind_of = family_of(memory.spec).image_kind
        kinds = len({kind_of(canvas) for row in self.workload.typical for canvas in row.canvases})
        image_mixes = comb(step_config.micro_batch_size + kinds, kinds)
        return memory.config.train.cuda_graphs and (kinds <= 1 or image_mixes <= _MOST_IMAGE_MIXES)


def layouts_of(given: MemoryModel) -> list[MemoryModel]:
    """`given`, and the same without FSDP if nothing is sharded: faster, but with a 16-bit copy."""
    mesh = replace(given.config.mesh, reshard_after_forward=False)
    copied = replace(given, config=replace(given.config, mesh=mesh))
    is_open = "mesh.reshard_after_forward" in given.config.defaulted
    return [given, copied] if is_open and given.uses_fsdp and not copied.uses_fsdp else [given]


def _mixes(modes: Sequence[Mode], layers: int, steps: int) -> list[tuple[Mode, ...]]:
    """Per-layer modes. Early layers get the leaner one: backward reaches them with most room."""
    mixes = [(modes[0],) * layers]
    for faster, leaner in pairwise(modes):
        for first in (-(-layers * step // steps) for step in range(1, steps + 1)):
            mixes.append((leaner,) * first + (faster,) * (layers - first))
    return list(dict.fromkeys(mixes))


@dataclass
class Tuner:
    search: Search
    budget: (
        int  # bytes of device memory. It determines the step config, so a resume stores only this
    )
    step_config: StepConfig
    workers: int

    @classmethod
    def start(cls, search: Search, device: torch.device, earlier_budget: int | None) -> "Tuner":
        """Collective. All ranks choose the same step config, for the rank with the least memory."""
        own = free_bytes(device), _workers(search, device), search.gpu, search.ranks_per_node
        free, workers, gpus, node_sizes = zip(*all_gather_objects(own), strict=True)
        budget = min(free)
        # Keep a resumed run bit-identical by reusing its budget, unless far more memory is free.
        if earlier_budget and budget / 2 <= earlier_budget <= budget * _DRIFT:
            budget = earlier_budget
        gpu = min(gpus, key=lambda gpu: (gpu.has_flash_attention, gpu))
        search = replace(search, gpu=gpu, ranks_per_node=min(node_sizes))
        step_config = search.fastest(budget)
        # The model is built once, so later searches must keep this choice of FSDP.
        search = replace(search, layouts=[replace(search.layouts[0], config=step_config.config)])
        return cls(search, budget, step_config, min(workers))

    def go_leaner(self, failed: Sequence[MicroBatch]) -> bool:
        """Retunes after running out of memory. False if the `auto` keys can save no more."""
        step_config, train = self.step_config, self.step_config.config.train
        can_split = train.micro_batch_size == "auto" and any(len(m.rows) > 1 for m in failed)
        can_recompute = train.activation_checkpointing == "auto" and any(
            step_config.checkpointing_for(micro) != self._full_checkpointing for micro in failed
        )
        if not (can_split or can_recompute or step_config.cuda_graphs):
            return False
        sizes = map(step_config.memory.bytes_of, failed)
        used = min(max(sizes, default=0), step_config.room) * (2 if step_config.cuda_graphs else 1)
        self.budget = int(step_config.memory.fixed_bytes() + _LEANER * used)
        self.step_config = self.search.fastest(self.budget)
        return True

    def remedy(self, failed: Sequence[MicroBatch]) -> str:
        """The keys that a user can set after a step ran out of memory."""
        rows = max((len(micro.rows) for micro in failed), default=1)
        used = set(map(self.step_config.checkpointing_for, failed))
        modes = {mode for own in used for mode in own.encoder + own.decoder}
        mode = max(modes, key=MODES.index, default="full")
        if rows <= 1 and not self.step_config.cuda_graphs:
            if used <= {self._full_checkpointing}:
                return (
                    "One row fills it. Raise mesh.tp, or lower data.max_tokens or the resolution."
                )
            mode = "full"
        # Set both keys, or `auto` would spend the memory that one saves on the other.
        keys = f"train.micro_batch_size={max(rows // 2, 1)} train.activation_checkpointing={mode}"
        if self.step_config.cuda_graphs:
            keys += " train.cuda_graphs=false"
        return f"Run the same command with {keys}."

    @property
    def _full_checkpointing(self) -> Checkpointing:
        return self.step_config.memory.checkpointing.everywhere("full")

    def facts(self) -> dict[str, str]:
        step_config = self.step_config
        rows = count(step_config.micro_batch_size, "row")
        if step_config.config.train.micro_batch_size == "auto":
            rows = f"about {rows}, within {max(self.budget, 0) / 2**30:.1f} GiB"
        return {
            "micro-batch": rows,
            "checkpointing": str(step_config.memory.checkpointing),
            "CUDA graphs": "on" if step_config.cuda_graphs else "off",
            "workers": f"{self.workers} per rank",
        }


def _workers(search: Search, device: torch.device) -> int:
    memory, config = search.layouts[0], search.layouts[0].config
    tiles = sum(canvas.tiles for canvas in search.workload.typical[-1].canvases)
    samples = samples_per_rank(config.train.batch_size, memory.ranks, config.mesh.tp)
    return worker_count(config, device, samples * tiles * 3 * memory.spec.vision.tile_size**2)
