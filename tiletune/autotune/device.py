"""The device of a run: its speed, and the memory that is really free on it."""

import gc
import multiprocessing
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from tiletune.autotune.hardware import CPU, GPUS, Gpu
from tiletune.config.schema import Config
from tiletune.data.workers import PREFETCH_FACTOR, cores_of_rank
from tiletune.distributed.mesh import launched_ranks
from tiletune.models.common import attention

# GPU memory outside tensors: the CUDA context, cuBLAS, cuDNN and kernel code, and NCCL.
_CONTEXT_BYTES, _LIBRARY_BYTES, _NCCL_BYTES = 2**29, 2**30, 2**29
_FRAGMENTATION = 0.05
_MOST_WORKERS = 16
_WORKER_BYTES = 2**29  # a dataloader worker's tokenizer, and the image that it is decoding
_CGROUP = Path("/sys/fs/cgroup")
# For cgroup v2 and v1: the limit's file, the statistics' file, and the key of unreclaimable memory.
_CGROUP_FILES = (
    ("memory.max", "memory.stat", "anon"),
    ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss"),
)


def hardware_of(device: torch.device) -> Gpu:
    """The most similar known GPU, with its FLOPs scaled to this device's multiprocessor count."""
    has_flash = attention.has_flash_attention(device)
    if device.type != "cuda":
        return CPU._replace(has_flash_attention=has_flash)
    own = torch.cuda.get_device_properties(device)
    capability, multiprocessors = own.major + own.minor / 10, own.multi_processor_count
    gpu = min(
        GPUS.values(),
        key=lambda g: (abs(g.capability - capability), abs(g.multiprocessors - multiprocessors)),
    )
    teraflops = gpu.teraflops * multiprocessors / gpu.multiprocessors
    return gpu._replace(teraflops=teraflops, has_flash_attention=has_flash)


def usable_bytes(gpu_bytes: float, ranks: int) -> int:
    """The bytes left for tensors on a GPU that runs nothing else."""
    overhead = _CONTEXT_BYTES + _LIBRARY_BYTES + (_NCCL_BYTES if ranks > 1 else 0)
    return int(gpu_bytes * (1 - _FRAGMENTATION) - overhead)


def free_bytes(device: torch.device) -> int:
    """The bytes that this rank can still allocate for tensors."""
    if device.type != "cuda":
        # Half is left to the data workers, the saves and the heap's fragmentation.
        return free_host_bytes() // 2
    release_cached_memory(device)
    free, _ = torch.cuda.mem_get_info(device)  # excludes the CUDA context
    return usable_bytes(free + _CONTEXT_BYTES, launched_ranks()[0])


def free_host_bytes() -> int:
    """This rank's share of the node's free RAM, within the container's limit."""
    free = int(psutil.virtual_memory().available)
    for limit, statistics, held in _CGROUP_FILES:
        with suppress(OSError, ValueError, KeyError):  # no such cgroup, or its limit is "max"
            used = dict(line.split() for line in (_CGROUP / statistics).read_text().splitlines())
            free = min(free, int((_CGROUP / limit).read_text()) - int(used[held]))
    return free // launched_ranks()[1]


def release_cached_memory(device: torch.device) -> None:
    """Frees what an earlier run in this process, or a failed step, left behind."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()


def worker_count(config: Config, device: torch.device, batch_bytes: int) -> int:
    """data.workers, where each worker prepares batches with so many bytes of pixels."""
    if isinstance(config.data.workers, int):
        return config.data.workers
    if multiprocessing.current_process().daemon:  # which can start no process
        return 0
    # On a GPU, keep a core to launch kernels and one to pin batches. On a CPU, torch's threads.
    cores = cores_of_rank()
    spare = max(cores - 2, 1) if device.type == "cuda" else cores - torch.get_num_threads()
    # Pinned memory rounds each batch up to a power of two.
    held = free_host_bytes() // 4 // (_WORKER_BYTES + 2 * (PREFETCH_FACTOR + 1) * batch_bytes)
    return max(min(spare, max(held, 1), _MOST_WORKERS), 0)
