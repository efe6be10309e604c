"""Gradient clipping over any mix of meshes, placements and plain tensors."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate

from dtensor_ext._torch_internals import (
    all_reduce,
    foreach_mul_,
    foreach_norm,
    local_of,
    reduce_partial,
    sharded_dim,
)

_ByPlacements = dict[tuple[Placement, ...], list[Tensor]]


@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2.0
) -> Tensor:
    """Scale the gradients in place so that their joint norm is at most `max_norm`.

    Returns the norm before clipping as a plain scalar tensor, in float32 or wider. A plain
    gradient counts once, as if replicated. The ranks of a mesh must list its parameters in the
    same order. Never waits for the device, and works without `install()`.
    """
    norm_type = float(norm_type)
    if not norm_type > 0:
        raise ValueError(f"norm_type must be positive or inf, got {norm_type}.")
    if isinstance(parameters, Tensor):
        parameters = [parameters]

    plain: list[Tensor] = []
    meshes: dict[DeviceMesh, _ByPlacements] = defaultdict(lambda: defaultdict(list))
    for parameter in parameters:
        grad = parameter.grad
        if isinstance(grad, DTensor):
            meshes[grad.device_mesh][grad.placements].append(local_of(grad))
        elif grad is not None:
            plain.append(grad)
    meshes = {mesh: grads for mesh, grads in meshes.items() if mesh.get_coordinate() is not None}
    shards = plain + [s for grads in meshes.values() for same in grads.values() for s in same]
    if not shards:
        return torch.zeros(())

    device = shards[0].device
    powers = [_mesh_power(mesh, grads, norm_type).to(device) for mesh, grads in meshes.items()]
    power = _combine([*powers, _local_power(plain, norm_type, device)], norm_type)
    is_double = any(shard.dtype in (torch.float64, torch.complex128) for shard in shards)
    norm = power if norm_type == math.inf else power ** (1 / norm_type)
    norm = norm.to(torch.float64 if is_double else torch.float32)

    scale = (max_norm / (norm + 1e-6)).clamp(max=1.0)
    for batch in _batches(shards):
        foreach_mul_(batch, scale.to(batch[0].device))
    return norm


def _mesh_power(mesh: DeviceMesh, grads: _ByPlacements, norm_type: float) -> Tensor:
    """Like `_local_power`, but all-reduced over the mesh, so that it covers the full gradients."""
    device = torch.device(mesh.device_type)
    dims = [
        m
        for m in range(mesh.ndim)
        if mesh.size(m) > 1 and any(sharded_dim(placements[m]) is not None for placements in grads)
    ]
    groups = [mesh.get_group(m) for m in dims]
    if len(dims) > 1 and mesh.size() == dist.get_world_size() and dist.group.WORLD is not None:
        dims, groups = list(range(mesh.ndim)), [dist.group.WORLD]

    counted = []
    for placements, shards in grads.items():
        values = _reduced(shards, mesh, placements)
        # On a mesh dim that is reduced over, count a replicated gradient on the first rank only.
        if all(mesh.get_local_rank(m) == 0 for m in dims if sharded_dim(placements[m]) is None):
            counted += values
    power = _local_power(counted, norm_type, device)

    if norm_type != math.inf:
        for group in groups:
            power = all_reduce(power, "sum", group)
        return power
    # A backend's max may drop a NaN, so NaN is reduced as a separate flag.
    pair = torch.stack([power, power.isnan().to(power.dtype)])
    for group in groups:
        pair = all_reduce(pair, "max", group)
    return pair[0].masked_fill(pair[1] > 0, math.nan)


def _reduced(
    shards: list[Tensor], mesh: DeviceMesh, placements: Sequence[Placement]
) -> list[Tensor]:
    """All-reduce Partial gradients: the norm of a sum does not follow from its terms' norms."""
    partials = [(m, p) for m, p in enumerate(placements) if isinstance(p, Partial)]
    if not partials:
        return shards
    if any(partial.reduce_op not in ("sum", "avg", "max", "min") for _, partial in partials):
        raise ValueError(f"A gradient placed as {placements} cannot be scaled term by term.")
    values = []
    for batch in _batches(shards):
        flat = torch.cat([shard.reshape(-1) for shard in batch])
        for m, partial in partials:
            flat = reduce_partial(flat, partial, mesh, m, Replicate())
        values.append(flat)
    return values


def _local_power(shards: list[Tensor], norm_type: float, device: torch.device) -> Tensor:
    """The sum of |x| ** norm_type, or the largest |x| for inf. In float64, to avoid overflow."""
    powers = [torch.zeros((), dtype=torch.float64, device=device)]
    for batch in _batches(shards):
        dtype = torch.promote_types(batch[0].dtype, torch.float32)
        norms = torch.stack(foreach_norm(batch, norm_type, dtype)).to(device, torch.float64)
        powers.append(norms.max() if norm_type == math.inf else norms.pow(norm_type).sum())
    return _combine(powers, norm_type)


def _combine(powers: list[Tensor], norm_type: float) -> Tensor:
    return torch.stack(powers).max() if norm_type == math.inf else torch.stack(powers).sum()


def _batches(shards: list[Tensor]) -> Iterator[list[Tensor]]:
    """Group by device and dtype for foreach kernels. Skips empty shards, which have no inf norm."""
    batches = defaultdict(list)
    for shard in shards:
        if shard.numel():
            batches[shard.device, shard.dtype].append(shard)
    yield from batches.values()
