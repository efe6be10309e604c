"""Settings that fit a GPU, found by simulating the cheapest changes first."""

from collections.abc import Callable, Iterator
from copy import deepcopy

from checkpoint.spec import ModelSpec
from tiletune.config import Config
from tiletune.errors import UserError
from tiletune.parallel.world import check_mesh
from tiletune.planning.simulation import SHARDED_STATE, Simulation

# The CUDA context, NCCL's buffers and the allocator's fragmentation, which no tensor accounts for.
_FIXED_OVERHEAD = 2 * 2**30
_FRAGMENTATION = 0.05


def usable_bytes(gpu_bytes: float) -> int:
    return int(gpu_bytes * (1 - _FRAGMENTATION) - _FIXED_OVERHEAD)


def find_fit(
    config: Config,
    spec: ModelSpec,
    ranks: tuple[int, int],
    budget: int,
    first: Simulation,
    simulate: Callable[[Config], Simulation],
) -> tuple[list[str], Simulation] | None:
    """KEY=VALUE changes that bring the peak within the budget. `ranks` is (in all, per node)."""
    sharded = sum(first.memory[kind] for kind in SHARDED_STATE) // config.mesh.replicate
    # Only offload shrinks the sharded state, so without room for that, start from it.
    for offload in (False, True) if sharded < budget and not config.mesh.cpu_offload else (True,):
        for candidate in _ever_leaner(config, spec, ranks, offload):
            changes = _changes(config, candidate)
            if changes and (result := simulate(candidate)).peak_bytes <= budget:
                return changes, result
    return None


def _ever_leaner(
    config: Config, spec: ModelSpec, ranks: tuple[int, int], offload: bool
) -> Iterator[Config]:
    config = deepcopy(config)
    mesh, train = config.mesh, config.train
    mesh.replicate, mesh.reshard_after_forward, mesh.cpu_offload = 1, True, offload
    yield config
    while train.micro_batch_size > 1:
        train.micro_batch_size //= 2
        yield config
    if train.activation_checkpointing not in (True, "full"):
        train.activation_checkpointing = "full"
        yield config
    while mesh.tp < ranks[1]:
        mesh.tp += 1
        try:
            check_mesh(mesh, spec, *ranks)
        except UserError:
            continue
        yield config


def _changes(before: Config, after: Config) -> list[str]:
    return [
        f"{section}.{key}={str(value).lower()}"
        for section in ("mesh", "train")
        for key, value in vars(getattr(after, section)).items()
        if value != getattr(getattr(before, section), key)
    ]
