"""Loads weights into a sharded model. Each rank reads only its own shards."""

from collections.abc import Callable, Mapping

import torch
from torch.distributed.tensor import DTensor

from checkpoint.errors import CheckpointError
from checkpoint.resize import Channels
from checkpoint.rounding import stochastic_round
from checkpoint.source import Source
from checkpoint.spec import ModelSpec, ResizeRule
from tiletune.distributed.collectives import all_or_none
from tiletune.distributed.shards import Shape, full_slices, local_slices, local_tensor, shape_of
from tiletune.models.registry import family_of, tensor_shapes


@torch.no_grad()
def load_weights(
    source: Source,
    spec: ModelSpec,
    targets: Mapping[str, torch.Tensor],
    progress: Callable[[int], None] | None = None,
    resize: str | None = None,
) -> None:
    """Collective if there is a process group. `targets` may be a subset of the model's tensors."""
    stored, wanted = tensor_shapes(source.description.spec), tensor_shapes(spec)
    tables = family_of(spec).position_tables
    rule = family_of(spec).resize_rule(resize, source.description.spec)
    resized = [n for n in tables if n in targets and stored[n] != wanted[n]]
    direct = [name for name in targets if name not in resized]
    with all_or_none():
        _check_targets(source, spec, targets, wanted)
        for done, name in enumerate(direct, start=1):
            local = local_tensor(targets[name])
            if local.numel():
                slices = local_slices(targets[name])
                values = source.read(name, slices)
                if values.dtype != source.dtypes[name]:  # a merged adapter, or fp32 master weights
                    values = stochastic_round(values, local.dtype, name, slices)
                local.copy_(values)
            if progress is not None:
                progress(done)
    for done, name in enumerate(resized, start=len(direct) + 1):
        assert rule
        _load_resized(source, name, stored[name], spec, rule, targets[name])
        if progress is not None:
            progress(done)


def _check_targets(
    source: Source,
    spec: ModelSpec,
    targets: Mapping[str, torch.Tensor],
    wanted: Mapping[str, Shape],
) -> None:
    folder = source.description.folder
    # The shapes that the source's tensors would have at the target's tile geometry.
    held = tensor_shapes(source.description.spec.with_geometry(spec.geometry))
    asked = [*((name, tuple(target.shape)) for name, target in targets.items()), *wanted.items()]
    for name, shape in asked:
        if shape != held.get(name):
            raise CheckpointError(
                f"{folder} has no {name} of shape {list(shape)}. "
                "Build the model from the spec of the opened source."
            )
    for name, target in targets.items():
        local = local_tensor(target)
        if local.is_meta:
            raise CheckpointError(f"{name} is on the meta device. Allocate it before loading.")
        if local.shape != shape_of(local_slices(target)):
            raise CheckpointError(f"{name} is not sharded as FSDP and TP shard their parameters.")


def _load_resized(
    source: Source, name: str, shape: Shape, spec: ModelSpec, rule: ResizeRule, target: torch.Tensor
) -> None:
    channels = Channels(shape[-1], target.device_mesh if isinstance(target, DTensor) else None)
    slices = (*full_slices(shape[:-1]), channels.span)
    # Install the strategies once for the whole table, because uninstalling clears DTensor's caches.
    with all_or_none(), channels.strategies():
        table = torch.empty(shape_of(slices), dtype=torch.float32, device="cpu")
        if table.numel():
            table.copy_(source.read(name, slices))
        table = family_of(spec).resize_table(name, table, source.description.spec, rule, channels)
    if isinstance(target, DTensor):
        table = channels.redistribute(table, target.placements)
    local_tensor(target).copy_(table)
