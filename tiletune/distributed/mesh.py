"""Starts a job's process group on a usable device, and forms its device mesh."""

import os
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from checkpoint.spec import ModelSpec
from tiletune.config.schema import MeshConfig
from tiletune.distributed.collectives import COLLECTIVE_TIMEOUT, all_gather_objects
from tiletune.distributed.heartbeat import heartbeat, set_stage
from tiletune.distributed.watchdog import shorter_timeout, watched
from tiletune.errors import UserError, count
from tiletune.models.common.attention import keep_cudnn_for_encoders

_SECONDS_TO_CONNECT = 180.0
_AMD_DRIVER = Path("/dev/kfd")
_ON_THE_CPU = "CUDA_VISIBLE_DEVICES= runs on the CPU."
_PATIENCE = timedelta(minutes=30)


@dataclass(frozen=True)
class World:
    device: torch.device
    mesh: DeviceMesh  # (replicate, shard, tp)

    @classmethod
    def of_process_group(cls, config: MeshConfig, device: torch.device) -> "World":
        shard = dist.get_world_size() // (config.replicate * config.tp)
        mesh = init_device_mesh(
            device.type,
            (config.replicate, shard, config.tp),
            mesh_dim_names=("replicate", "shard", "tp"),
        )
        return cls(device, mesh)

    @property
    def rank(self) -> int:
        return self.mesh.get_rank()

    @property
    def size(self) -> int:
        return self.mesh.size()

    @property
    def tp(self) -> int:
        return self.mesh.size(2)

    @property
    def data_size(self) -> int:
        """The data parallel size. The ranks of a TP group hold the same samples."""
        return self.size // self.tp

    @property
    def data_rank(self) -> int:
        return self.rank // self.tp

    def sum_over_data(self, values: torch.Tensor) -> torch.Tensor:
        """Sums in place over the data parallel ranks. A CPU tensor needs no GPU sync."""
        if self.size > 1:
            dist.all_reduce(values)
        return values.div_(self.tp)


def launched_ranks() -> tuple[int, int]:
    """How many ranks torchrun started: in all, and on this node."""
    size = int(os.environ.get("WORLD_SIZE", "1"))
    return size, int(os.environ.get("LOCAL_WORLD_SIZE", size))


def check_mesh(config: MeshConfig, spec: ModelSpec, ranks: int, ranks_per_node: int) -> None:
    tp, replicate = config.tp, config.replicate
    sizes = {
        f"the world size, {ranks}": ranks,
        f"the {ranks_per_node} ranks of a node, and TP must stay within one": ranks_per_node,
        f"the decoder's {spec.text.heads} heads": spec.text.heads,
        f"the decoder's {spec.text.kv_heads} key-value heads": spec.text.kv_heads,
        f"the encoder's {spec.vision.heads} heads": spec.vision.heads,
    }
    for what, size in sizes.items():
        if size % tp:
            fitting = [n for n in range(1, ranks + 1) if not any(s % n for s in sizes.values())]
            raise UserError(
                f"mesh.tp={tp} does not divide {what}. "
                f"With {ranks} ranks, use mesh.tp={' or '.join(map(str, fitting))}."
            )
    if ranks % (tp * replicate):
        raise UserError(
            f"mesh.replicate={replicate} times mesh.tp={tp} does not divide the world size, "
            f"{ranks}. Use a mesh.replicate that divides {ranks // tp}."
        )


def local_device() -> torch.device:
    """This rank's GPU, or the CPU on a machine without one."""
    # Packed batches have a new shape almost every time, which fragments fixed segments.
    if "PYTORCH_ALLOC_CONF" not in os.environ:
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    if not torch.cuda.is_available():
        _refuse_unused_gpus()
        return torch.device("cpu")
    gpus, local_ranks = torch.cuda.device_count(), launched_ranks()[1]
    if gpus < local_ranks:
        raise UserError(
            f"{local_ranks} ranks were started on a node with {gpus} GPUs. Use --nproc-per-node "
            f"{gpus}, or set CUDA_VISIBLE_DEVICES= to run on the CPU."
        )
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))


@contextmanager
def join_ranks(device: torch.device, timeout: float) -> Iterator[None]:
    """Start the process group, unless the caller has one. Without torchrun, it has one rank."""
    if device.type == "cuda":
        start_gpu(device)
    ours = not dist.is_initialized()
    if ours:
        os.environ.setdefault("TORCH_FR_BUFFER_SIZE", "2000")  # turns the flight recorder on
        store, rank, size = fresh_store()
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(
            backend, store=store, rank=rank, world_size=size, timeout=COLLECTIVE_TIMEOUT
        )
    try:
        with watched(timeout):
            yield
    except BaseException:
        # Tearing a group down waits for ranks that may never come.
        ours = ours and dist.get_world_size() == 1
        raise
    finally:
        if ours:
            dist.destroy_process_group()


def form_world(config: MeshConfig) -> World:
    """Collective, within `join_ranks`."""
    world = World.of_process_group(config, local_device())
    for group in world.mesh.get_all_groups():
        group.set_timeout(COLLECTIVE_TIMEOUT)
    _open_links(world)
    if config.cpu_offload and world.device.type == "cuda" and torch.get_num_threads() == 1:
        # torchrun leaves each rank one thread, and AdamW runs on the host.
        torch.set_num_threads(max(len(os.sched_getaffinity(0)) // launched_ranks()[1], 1))
    return world


def _open_links(world: World) -> None:
    """NCCL connects on a group's first collective. Do that while the GPU's memory is free."""
    all_gather_objects(None)  # a barrier, so that a late rank is not taken for a bad link
    set_stage("the first exchange between ranks")
    with shorter_timeout(_SECONDS_TO_CONNECT):
        for group in (dist.group.WORLD, *world.mesh.get_all_groups()):
            if (size := dist.get_world_size(group)) > 1:
                sent, received = torch.ones(2, size, device=world.device)
                dist.all_reduce(sent, group=group)
                dist.all_to_all_single(received, sent, group=group)
                received.tolist()  # waits for the device
                heartbeat()


@contextmanager
def join_world(config: MeshConfig) -> Iterator[World]:
    with join_ranks(local_device(), config.timeout):
        yield form_world(config)


def start_gpu(device: torch.device) -> None:
    torch.cuda.set_device(device)
    if torch.version.hip is None:
        _refuse_older_than_the_wheel(device)
    keep_cudnn_for_encoders()


def _refuse_unused_gpus() -> None:
    if gpus := torch.cuda.device_count():  # which asks the driver, not the CUDA runtime
        raise UserError(
            f"This machine has {count(gpus, 'GPU')}, but torch {torch.__version__} cannot "
            f"start CUDA {torch.version.cuda}. Update the driver, or install the torch wheel "
            f"for the CUDA that `nvidia-smi` shows. {_ON_THE_CPU}"
        )
    if _AMD_DRIVER.exists() and "CUDA_VISIBLE_DEVICES" not in os.environ:
        raise UserError(
            f"This machine has an AMD GPU, which torch {torch.__version__} does not see. "
            f"Install torch's ROCm wheel. {_ON_THE_CPU}"
        )


def _refuse_older_than_the_wheel(device: torch.device) -> None:
    major, minor = torch.cuda.get_device_capability(device)
    built = [int(name.partition("_")[2].rstrip("af")) for name in torch.cuda.get_arch_list()]
    if 10 * major + minor < min(built, default=0):
        raise UserError(
            f"torch {torch.__version__} has no kernels for the {torch.cuda.get_device_name(device)}"
            f", of compute capability {major}.{minor}. Install the torch wheel for CUDA 12.6. "
            + _ON_THE_CPU
        )


def fresh_store() -> tuple[dist.Store, int, int]:
    """The store, this rank and the world size. Without torchrun, there is one rank.

    torchrun keeps its store over a restart, with the old workers' addresses in it, and its nodes
    count restarts differently. So rank 0 draws a new prefix, and hands it to each living rank.
    """
    if "RANK" not in os.environ or os.environ.get("WORLD_SIZE", "1") == "1":
        return dist.HashStore(), 0, 1
    store, rank, size = next(dist.rendezvous("env://", timeout=_PATIENCE))
    token = uuid.uuid4().hex
    if rank == 0:
        _hand_out(store, token, size)
        return dist.PrefixStore(token, store), rank, size
    store.set(f"asks/{rank}", token)
    prefix = store.get(f"answer/{token}").decode()
    store.set(f"{prefix}/joined/{rank}", "")
    return dist.PrefixStore(prefix, store), rank, size


def _hand_out(store: dist.Store, prefix: str, size: int) -> None:
    """Sends `prefix` to each rank until it confirms, since a request may be a dead worker's."""
    deadline = time.monotonic() + _PATIENCE.total_seconds()
    absent = list(range(1, size))
    while absent := [rank for rank in absent if not store.check([f"{prefix}/joined/{rank}"])]:
        if time.monotonic() > deadline:
            raise TimeoutError(f"Ranks {absent} did not start within {_PATIENCE}.")
        for rank in absent:
            if store.check([f"asks/{rank}"]):
                store.set(f"answer/{store.get(f'asks/{rank}').decode()}", prefix)
        time.sleep(0.02)
