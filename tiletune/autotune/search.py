"""The fastest setting that fits the memory, for the keys that are `auto`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise, product
from math import comb, sqrt
from statistics import fmean

from tiletune.autotune.hardware import Gpu
from tiletune.autotune.memory import MemoryModel
from tiletune.autotune.step_config import EAGER_PADDING, GRAPH_PADDING, StepConfig
from tiletune.autotune.step_time import StepTime
from tiletune.autotune.workload import Workload, samples_per_rank
from tiletune.config.schema import Mode
from tiletune.distributed.activation_checkpoint import MODES
from tiletune.models.common.attention_kernels import suits_flash_attention
from tiletune.models.registry import family_of

_ENCODER_MIXES, _DECODER_MIXES = 4, 2  # steps from one mode in every layer to the next
_MOST_IMAGE_MIXES = 10  # of the kinds of images in a micro-batch. Each needs graphs of its own
_LEAST_GRAPH_GAIN = 1.05  # which repays the captures


@dataclass(frozen=True)
class Search:
    layouts: Sequence[MemoryModel]  # of the config as it is given, and as it may be instead
    workload: Workload
    gpu: Gpu
    ranks_per_node: int

    def fastest(self, budget: float) -> StepConfig:
        """Within so many bytes of a device. If nothing fits, the leanest."""
        fitting = [setting for setting in self._settings(budget) if self._fits(setting)]
        return min(fitting, key=self._cost) if fitting else self._leanest(budget)

    def _cost(self, setting: StepConfig) -> float:
        seconds = StepTime(setting, self.workload.work, self.ranks_per_node).total_seconds(self.gpu)
        return seconds * (_LEAST_GRAPH_GAIN if setting.cuda_graphs else 1)

    def _settings(self, budget: float) -> Iterator[StepConfig]:
        for layout in self.layouts:
            room = budget - layout.fixed_bytes()
            for footprint in self._checkpointings(layout) if room > 0 else ():
                eager = room / self._padded_share(footprint, EAGER_PADDING)
                yield self._setting(footprint, eager, cuda_graphs=False)
                # The graphs' pool holds one micro-batch, and eager passes need as much again.
                half = room / 2 / self._padded_share(footprint, GRAPH_PADDING)
                graphed = self._setting(footprint, half, cuda_graphs=True)
                if self._can_capture(graphed):
                    yield graphed

    def _padded_share(self, footprint: MemoryModel, padding: float) -> float:
        """How much padding may grow the memory. Text can be cheap in FLOPs and not in bytes."""
        work, row = self.workload.work, self.workload.typical[-1]
        text_growth = min(padding * work.forward_flops / work.decoder_matmuls, 1)
        text_share = footprint.sample_bytes(row.tokens, ()) / footprint.bytes_of(row)
        return 1 + padding + text_growth * text_share

    def _setting(self, footprint: MemoryModel, room: float, cuda_graphs: bool) -> StepConfig:
        config = footprint.config
        most = samples_per_rank(config.train.batch_size, footprint.ranks, config.mesh.tp)
        size = config.train.micro_batch_size
        if not isinstance(size, int):
            # So many rows should fit in most steps, and not only in an average one.
            each = [footprint.bytes_of(row) for row in self.workload.typical]
            mean = fmean(each)
            deviation = sqrt(fmean((own - mean) ** 2 for own in each))
            size = max(int((room - deviation * sqrt(min(room / mean, most))) / mean), 1)
        row_flops = self.workload.work.forward_flops
        return StepConfig(footprint, room, min(size, most), cuda_graphs, row_flops)

    def _fits(self, setting: StepConfig) -> bool:
        is_auto = setting.config.train.micro_batch_size == "auto"
        rows, footprint = 1 if is_auto else setting.micro_batch_size, setting.footprint
        if rows * footprint.bytes_of(self.workload.typical[-1]) > setting.room:
            return False
        if not setting.cuda_graphs:
            return True
        # A rare large row could have had the pool's memory.
        costliest = self.workload.costliest
        return (
            setting.footprint_for(footprint.bytes_of(costliest)).bytes_of(costliest) <= setting.room
        )

    def _leanest(self, budget: float) -> StepConfig:
        """The formula errs high, so it may yet fit."""
        layout = min(self.layouts, key=MemoryModel.fixed_bytes)
        *_, footprint = self._checkpointings(layout)
        room = max(budget - layout.fixed_bytes(), 0)
        return self._setting(footprint, room, cuda_graphs=False)

    def _checkpointings(self, layout: MemoryModel) -> Iterator[MemoryModel]:
        """The leanest comes last."""
        train, given = layout.config.train, layout.checkpointing
        if train.activation_checkpointing != "auto":
            yield layout
            return
        # Keeping attention watches each op, and compilation hides them.
        modes = [mode for mode in MODES if not (train.compile and mode == "keep_attention")]
        encoders = _mixes(modes, len(given.encoder), _ENCODER_MIXES)
        for encoder, decoder in product(
            encoders if layout.encoder_trains else [given.encoder],
            _mixes(modes, len(given.decoder), _DECODER_MIXES),
        ):
            yield replace(layout, checkpointing=replace(given, encoder=encoder, decoder=decoder))

    def _can_capture(self, setting: StepConfig) -> bool:
        footprint = setting.footprint
        # Only varlen attention takes the sequences' lengths from a tensor.
        suits = suits_flash_attention(footprint.dtype, footprint.spec.text.head_dim)
        if not (suits and self.gpu.has_flash_attention) or footprint.uses_fsdp:
            return False
        kind_of = family_of(footprint.spec).image_kind
        kinds = len({kind_of(canvas) for row in self.workload.typical for canvas in row.canvases})
        has_few_shapes = (
            kinds <= 1 or comb(setting.micro_batch_size + kinds, kinds) <= _MOST_IMAGE_MIXES
        )
        return setting.config.train.cuda_graphs and has_few_shapes


def layouts_of(given: MemoryModel) -> list[MemoryModel]:
    """Where nothing is sharded, FSDP only saves the weights' 16-bit copy, at a cost in time."""
    mesh = replace(given.config.mesh, reshard_after_forward=False)
    copied = replace(given, config=replace(given.config, mesh=mesh))
    is_open = "mesh.reshard_after_forward" in given.config.defaulted
    return [given, copied] if is_open and given.uses_fsdp and not copied.uses_fsdp else [given]


def _mixes(modes: Sequence[Mode], layers: int, steps: int) -> list[tuple[Mode, ...]]:
    """The first layers get the leaner mode, since they are recomputed last, with the most room."""
    mixes = [(modes[0],) * layers]
    for faster, leaner in pairwise(modes):
        for count in (-(-layers * step // steps) for step in range(1, steps + 1)):
            mixes.append((leaner,) * count + (faster,) * (layers - count))
    return list(dict.fromkeys(mixes))
