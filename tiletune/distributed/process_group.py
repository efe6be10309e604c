"""What a rank needs before it joins the process group: a usable device, and a rendezvous store."""

import os
import time
import uuid
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from tiletune.errors import UserError, count
from tiletune.models.common.attention_kernels import keep_cudnn_for_encoders

_AMD_DRIVER = Path("/dev/kfd")
_ON_THE_CPU = "CUDA_VISIBLE_DEVICES= runs on the CPU."
_PATIENCE = timedelta(minutes=30)


def choose_device(local_ranks: int) -> torch.device:
    # Packed batches have a new shape almost every time, which fragments fixed segments.
    if "PYTORCH_ALLOC_CONF" not in os.environ:
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    if not torch.cuda.is_available():
        _refuse_unused_gpus()
        return torch.device("cpu")
    gpus = torch.cuda.device_count()
    if gpus < local_ranks:
        raise UserError(
            f"{local_ranks} ranks were started on a node with {gpus} GPUs. Use --nproc-per-node "
            f"{gpus}, or set CUDA_VISIBLE_DEVICES= to run on the CPU."
        )
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))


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
    """A request may be a dead worker's, so answer until the rank itself confirms."""
    deadline = time.monotonic() + _PATIENCE.total_seconds()
    absent = list(range(1, size))
    while absent := [rank for rank in absent if not store.check([f"{prefix}/joined/{rank}"])]:
        if time.monotonic() > deadline:
            raise TimeoutError(f"Ranks {absent} did not start within {_PATIENCE}.")
        for rank in absent:
            if store.check([f"asks/{rank}"]):
                store.set(f"answer/{store.get(f'asks/{rank}').decode()}", prefix)
        time.sleep(0.02)
