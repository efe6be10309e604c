"""A run's setting: chosen as it starts, and made leaner if its memory runs out."""

import multiprocessing
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from tiletune.autotune.device import free_bytes, free_host_bytes
from tiletune.autotune.search import Search
from tiletune.autotune.step_config import StepConfig
from tiletune.autotune.workload import samples_per_rank
from tiletune.data.batching.micro_batches import MicroBatch
from tiletune.data.workers import PREFETCH_FACTOR, cores_of_rank
from tiletune.distributed.activation_checkpoint import MODES, Checkpointing
from tiletune.distributed.collectives import all_gather_objects
from tiletune.errors import count

_LEANER = 0.7  # of the activations that did not fit
_DRIFT = 1.02  # of the free memory between launches, which its margins absorb
_MOST_WORKERS = 16
_WORKER_BYTES = 2**29  # of its own: the tokenizer, and an image that is being decoded


@dataclass
class Tuner:
    search: Search
    budget: int  # bytes of a device. The setting follows from it, so a resume needs no more
    setting: StepConfig
    workers: int

    @classmethod
    def start(cls, search: Search, device: torch.device, earlier_budget: int | None) -> "Tuner":
        """Collective. All ranks come to the same setting, that of the one with the least."""
        own = free_bytes(device), _workers(search, device), search.gpu, search.ranks_per_node
        free, workers, gpus, node_sizes = zip(*all_gather_objects(own), strict=True)
        budget = min(free)
        # The same micro-batches give the same bits. Only much more memory is worth other ones.
        if earlier_budget and budget / 2 <= earlier_budget <= budget * _DRIFT:
            budget = earlier_budget
        gpu = min(gpus, key=lambda gpu: (gpu.has_flash_attention, gpu))
        search = replace(search, gpu=gpu, ranks_per_node=min(node_sizes))
        setting = search.fastest(budget)
        # The model is built once, so later settings keep this one's use of FSDP.
        search = replace(search, layouts=[replace(search.layouts[0], config=setting.config)])
        return cls(search, budget, setting, min(workers))

    def go_leaner(self, failed: Sequence[MicroBatch]) -> bool:
        """After a step ran out of memory. False if the keys that are `auto` can do no more."""
        setting, train = self.setting, self.setting.config.train
        can_split = train.micro_batch_size == "auto" and any(len(m.rows) > 1 for m in failed)
        can_recompute = train.activation_checkpointing == "auto" and any(
            setting.checkpointing_for(micro) != self._full_checkpointing for micro in failed
        )
        if not (can_split or can_recompute or setting.cuda_graphs):
            return False
        sizes = map(setting.footprint.bytes_of, failed)
        used = min(max(sizes, default=0), setting.room) * (2 if setting.cuda_graphs else 1)
        self.budget = int(setting.footprint.fixed_bytes() + _LEANER * used)
        self.setting = self.search.fastest(self.budget)
        return True

    def remedy(self, failed: Sequence[MicroBatch]) -> str:
        """The keys that a user can set after a step ran out of memory."""
        rows = max((len(micro.rows) for micro in failed), default=1)
        used = set(map(self.setting.checkpointing_for, failed))
        modes = {mode for own in used for mode in own.encoder + own.decoder}
        mode = max(modes, key=MODES.index, default="full")
        if rows <= 1 and not self.setting.cuda_graphs:
            if used <= {self._full_checkpointing}:
                return "One row fills it. Raise mesh.tp, or lower data.max_tokens or the tile size."
            mode = "full"
        # Both, or `auto` would spend what one of them saves on the other.
        keys = f"train.micro_batch_size={max(rows // 2, 1)} train.activation_checkpointing={mode}"
        if self.setting.cuda_graphs:
            keys += " train.cuda_graphs=false"
        return f"Run the same command with {keys}."

    @property
    def _full_checkpointing(self) -> Checkpointing:
        return self.setting.footprint.checkpointing.everywhere("full")

    def facts(self) -> dict[str, str]:
        setting = self.setting
        rows = count(setting.micro_batch_size, "row")
        if setting.config.train.micro_batch_size == "auto":
            rows = f"about {rows}, within {max(self.budget, 0) / 2**30:.1f} GiB"
        return {
            "micro-batch": rows,
            "checkpointing": str(setting.footprint.checkpointing),
            "CUDA graphs": "on" if setting.cuda_graphs else "off",
            "workers": f"{self.workers} per rank",
        }


def _workers(search: Search, device: torch.device) -> int:
    footprint, config = search.layouts[0], search.layouts[0].config
    if isinstance(config.data.workers, int):
        return config.data.workers
    if multiprocessing.current_process().daemon:  # which can start no process
        return 0
    # A GPU's rank needs a core to launch kernels and one to pin batches. A CPU's needs its threads.
    cores = cores_of_rank()
    spare = max(cores - 2, 1) if device.type == "cuda" else cores - torch.get_num_threads()
    tiles = sum(canvas.tiles for canvas in search.workload.typical[-1].canvases)
    samples = samples_per_rank(config.train.batch_size, footprint.ranks, config.mesh.tp)
    step_bytes = samples * tiles * 3 * footprint.spec.vision.tile_size**2
    # Pinned memory rounds each batch up to a power of two.
    held = free_host_bytes() // 4 // (_WORKER_BYTES + 2 * (PREFETCH_FACTOR + 1) * step_bytes)
    return max(min(spare, max(held, 1), _MOST_WORKERS), 0)
