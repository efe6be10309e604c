"""AdamW, its LR schedule, and its state as a flat dict of tensors."""

import math
from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from checkpoint.spec import ModelSpec
from tiletune.config.schema import OptimizerConfig
from tiletune.distributed.shards import local_tensor
from tiletune.models.registry import POSITION_TABLES, family_of

# DTensor's sharding propagation is quadratic in a fused call's tensors: 20 s for the 90B's LoRA.
_GROUP_SIZE = 32


def lr_factor(config: OptimizerConfig, step: int, steps: int) -> float:
    """The LR schedule, as a fraction of the peak rate. Steps count from 1, and none gets 0."""
    warmup = math.ceil(config.warmup * steps)
    if step <= warmup:
        return step / warmup
    done = (step - warmup - 1) / (steps - warmup)
    left = {"cosine": (1 + math.cos(math.pi * done)) / 2, "linear": 1 - done, "constant": 1.0}
    floor = config.final_lr_fraction
    return floor + (1 - floor) * left[config.schedule]


def build_optimizer(
    parameters: Mapping[str, nn.Parameter], spec: ModelSpec, config: OptimizerConfig
) -> torch.optim.AdamW:
    part_of = family_of(spec).part_of
    # A fused kernel takes tensors of one mesh.
    groups: dict[tuple[object, bool, float], list[nn.Parameter]] = defaultdict(list)
    for name, parameter in parameters.items():
        is_table = name in POSITION_TABLES
        own_rate = getattr(config, f"{'table' if is_table else part_of(name)}_lr")
        peak = config.lr if own_rate is None else own_rate
        decays = parameter.ndim > 1 and not is_table
        groups[getattr(parameter, "device_mesh", None), decays, peak].append(parameter)
    is_sharded = any(mesh is not None for mesh, _, _ in groups)
    size = _GROUP_SIZE if is_sharded else len(parameters)
    optimizer = torch.optim.AdamW(
        [
            {
                "params": members[start : start + size],
                "weight_decay": config.weight_decay if decays else 0.0,
                "peak_lr": peak,
            }
            for (_, decays, peak), members in groups.items()
            for start in range(0, len(members), size)
        ],
        lr=config.lr,
        betas=(config.betas[0], config.betas[1]),
        eps=config.eps,
        fused=True,
    )
    # AdamW creates its state lazily. Creating it now gives every checkpoint the same keys, and
    # makes a lack of memory show before the first step.
    for parameter in parameters.values():
        optimizer.state[parameter] = {
            "step": torch.zeros((), device=local_tensor(parameter).device),
            "exp_avg": torch.zeros_like(parameter),
            "exp_avg_sq": torch.zeros_like(parameter),
        }
    return optimizer


def optimizer_state(
    optimizer: torch.optim.Optimizer, parameters: Mapping[str, nn.Parameter]
) -> dict[str, Tensor]:
    """The live tensors, so that loading into them restores the optimizer."""
    return {
        f"{name}.{key}": value
        for name, parameter in parameters.items()
        for key, value in optimizer.state[parameter].items()
    }
