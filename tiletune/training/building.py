"""From a config to a sharded model whose weights are not yet filled in."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import nn

from checkpoint.families import POSITION_TABLES, family_of
from checkpoint.spec import ModelSpec
from tiletune.config import Config
from tiletune.families import architecture_of
from tiletune.model.lora import add_adapters
from tiletune.model.whole import Model
from tiletune.parallel.parallelize import defers_all_reduce, parallelize
from tiletune.parallel.world import World
from tiletune.training.lora_setup import LoraPlan


@dataclass(frozen=True)
class ShardedModel:
    module: Model
    # The shards. While FSDP has a layer gathered, the module itself shows other tensors.
    weights: dict[str, nn.Parameter]
    compute_dtype: torch.dtype
    defers_all_reduce: bool

    @property
    def trainable(self) -> dict[str, nn.Parameter]:
        return {name: weight for name, weight in self.weights.items() if weight.requires_grad}

    def resumable(self, lora: LoraPlan | None) -> dict[str, nn.Parameter]:
        """The weights that a checkpoint holds. A LoRA run finds the rest in its base."""
        names = (*lora.factors, *lora.whole) if lora else self.weights
        return {name: self.weights[name] for name in names}


def compute_dtype(config: Config, device: torch.device) -> torch.dtype:
    precision = config.train.precision or ("bf16" if device.type == "cuda" else "fp32")
    return torch.bfloat16 if precision == "bf16" else torch.float32


def build_model(
    config: Config,
    spec: ModelSpec,
    source_dtypes: Mapping[str, torch.dtype],
    lora: LoraPlan | None,
    world: World,
) -> ShardedModel:
    outline = outline_model(config, spec, source_dtypes, lora, world)
    return allocate(outline, config, world)


def outline_model(
    config: Config,
    spec: ModelSpec,
    source_dtypes: Mapping[str, torch.dtype],
    lora: LoraPlan | None,
    world: World,
) -> Model:
    """Sharded, and still on the meta device."""
    with torch.device("meta"):
        model = architecture_of(spec).build()
        if lora:
            add_adapters(model, lora.layers, config.lora.dropout)
    dtype = compute_dtype(config, world.device)
    trainable = _trainable_names(model, config, lora)
    for name, parameter in model.weights().items():
        parameter.requires_grad_(name in trainable)
        # What trains has fp32 masters. What does not is held in bf16, if that loses nothing.
        if name not in trainable and name not in POSITION_TABLES and source_dtypes[name] == dtype:
            parameter.data = parameter.data.to(dtype)
    parallelize(model, world, config, dtype)
    return model


def allocate(model: Model, config: Config, world: World) -> ShardedModel:
    model.to_empty(device="cpu" if config.mesh.cpu_offload else world.device)
    dtype = compute_dtype(config, world.device)
    return ShardedModel(model, model.weights(), dtype, defers_all_reduce(config.mesh))


def _trainable_names(model: Model, config: Config, lora: LoraPlan | None) -> set[str]:
    if lora is None:
        part_of = architecture_of(model.spec).part_of
        return {n for n in model.weights() if part_of(n) in config.train.trainable}
    return {*lora.factors, *(family_of(model.spec).table_modules if lora.train_tables else ())}
