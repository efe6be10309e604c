"""From a config to a sharded model whose weights are not yet filled in."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule

from checkpoint.keys import EMBEDDING, UNUSED
from checkpoint.spec import ModelSpec
from tiletune.builder.lora import LoraPlan
from tiletune.builder.quantize import QuantPlan, keep_embedding_on_host, quantize_layers
from tiletune.config.schema import Config
from tiletune.distributed.ddp import GradientBuffer, MixedPrecision
from tiletune.distributed.mesh import World
from tiletune.distributed.parallelize import defers_all_reduce, gathers_once, parallelize, reshard
from tiletune.errors import UserError
from tiletune.models.common.lora import add_adapters
from tiletune.models.common.model import Model
from tiletune.models.registry import POSITION_TABLES, family_of

PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class ShardedModel:
    module: Model
    # The master weights. The module may hold FSDP's gathered tensors or 16-bit copies instead.
    weights: dict[str, nn.Parameter]
    compute_dtype: torch.dtype
    defers_all_reduce: bool
    gathers_once: bool = False
    # Set only without FSDP, which otherwise does both jobs.
    mixed_precision: MixedPrecision | None = None
    gradients: GradientBuffer | None = None

    @property
    def trainable(self) -> dict[str, nn.Parameter]:
        return {name: weight for name, weight in self.weights.items() if weight.requires_grad}

    def resumable(self, lora: LoraPlan | None) -> dict[str, nn.Parameter]:
        """The weights that a checkpoint holds. A LoRA run finds the rest in its base."""
        names = (*lora.factors, *lora.full_weights) if lora else self.weights
        return {name: self.weights[name] for name in names}

    def release(self) -> None:
        """Frees the weights that FSDP gathered, or marks the 16-bit copies as stale."""
        if self.mixed_precision:
            self.mixed_precision.expire()
        else:
            reshard(self.module)

    @property
    def can_restart(self) -> bool:
        """Whether a step that failed midway can be retried. With FSDP, torch 2.11 cannot."""
        return not isinstance(self.module, FSDPModule) or hasattr(FSDPModule, "reset_iter_state")

    def restart(self) -> None:
        if isinstance(self.module, FSDPModule):
            self.module.zero_grad()  # reset_iter_state leaves the gathered weights' gradients
            self.module.reset_iter_state()


def fastest_precision(device: torch.device) -> str:
    if device.type != "cuda":
        return "fp32"
    # Where bf16 is emulated, no fused attention kernel takes it.
    return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"


def compute_dtype(config: Config, spec: ModelSpec, device: torch.device) -> torch.dtype:
    return chosen_dtype(config, spec, fastest_precision(device))


def chosen_dtype(config: Config, spec: ModelSpec, fastest: str) -> torch.dtype:
    """train.precision, or else the device's `fastest` precision if the model can take it."""
    precision, family = config.train.precision or fastest, family_of(spec)
    if precision != "fp16" or not family.overflows_fp16:
        return PRECISIONS[precision]
    if config.train.precision:
        raise UserError(
            f"train.precision is fp16, which the activations of {family.title} overflow. "
            "Leave the key out, or use bf16 or fp32."
        )
    return torch.float32


def build_on_meta(
    config: Config,
    spec: ModelSpec,
    source_dtypes: Mapping[str, torch.dtype],
    lora: LoraPlan | None,
    world: World,
    quantized: QuantPlan | None = None,
) -> Model:
    """The parallelized model, still on the meta device."""
    dtype = compute_dtype(config, spec, world.device)
    with torch.device("meta"):
        model = family_of(spec).build()
        if quantized and lora and EMBEDDING not in lora.full_weights:
            keep_embedding_on_host(model, source_dtypes[EMBEDDING], dtype)
        if lora:
            add_adapters(model, lora.layers, config.lora.dropout)
        quantize_layers(model, quantized or {}, world.tp)
    trainable = _trainable_names(model, config, lora)
    packed = (name for name, weight in model.weights().items() if weight.dtype == torch.uint8)
    kept = {*trainable, *POSITION_TABLES, *packed, *[EMBEDDING] * len(model.host_weights())}
    for name, parameter in model.weights().items():
        parameter.requires_grad_(name in trainable)
        # Trained weights have fp32 masters. Frozen ones are held in the compute dtype if that is
        # lossless, or if the export can reread them from the base model.
        in_base = lora is not None and name not in lora.full_weights
        if name not in kept and (in_base or source_dtypes[name] == dtype):
            parameter.data = parameter.data.to(dtype)
    parallelize(model, world, config, dtype)
    return model


def allocate(model: Model, config: Config, world: World) -> ShardedModel:
    model.allocate("cpu" if config.mesh.cpu_offload else world.device)
    dtype = compute_dtype(config, model.spec, world.device)
    once = gathers_once(config, world.mesh["shard"].size())
    weights = model.weights()  # before MixedPrecision swaps in its copies
    if isinstance(model, FSDPModule):
        return ShardedModel(model, weights, dtype, defers_all_reduce(config.mesh), once)
    copies = MixedPrecision(model, dtype)
    trainable = {name: weight for name, weight in weights.items() if weight.requires_grad}
    gradients = GradientBuffer(trainable, model.weights()) if trainable else None
    return ShardedModel(model, weights, dtype, False, once, copies, gradients)


def _trainable_names(model: Model, config: Config, lora: LoraPlan | None) -> set[str]:
    if lora is None:
        part_of = family_of(model.spec).part_of
        return {n for n in model.weights() if part_of(n) in config.train.trainable}
    # A PEFT adapter may have factors for layers that never run.
    factors = (name for name in lora.factors if not name.startswith(UNUSED))
    return {*factors, *(family_of(model.spec).table_modules if lora.train_tables else ())}
