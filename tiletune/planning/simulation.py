"""Rank 0 of a run, on fake tensors and a fake process group: load, forward, backward, update."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from unittest.mock import patch

import torch
import torch.distributed as dist
import torch.nn.functional as F

from checkpoint.families import family_of, tensor_shapes
from checkpoint.loading import load_weights
from checkpoint.ranks.boxes import Box, box_shape
from checkpoint.source import Description
from checkpoint.spec import ModelSpec
from dtensor_ext._torch_internals import FakeTensorMode
from tiletune.batching.loader import pack_micro_batch
from tiletune.config import Config
from tiletune.data.processing.sample import Sample
from tiletune.model.inputs import map_tensors
from tiletune.parallel.parallelize import defers_all_reduce
from tiletune.parallel.world import World
from tiletune.planning.tracing import Trace
from tiletune.training import step
from tiletune.training.building import allocate, outline_model
from tiletune.training.lora_setup import plan_lora
from tiletune.training.optimizer import build_optimizer, optimizer_state

SHARDED_STATE = ("parameters", "gradients", "optimizer")


@dataclass(frozen=True)
class Simulation:
    memory: Counter[str]  # bytes by kind, at the device's fullest moment
    host_bytes: int  # offloaded state, and a background save's copy of all that changes
    work: Counter[str]  # of this rank in one step: "flops", and each collective's payload bytes
    trainable_parameters: int
    checkpoint_bytes: int

    @property
    def peak_bytes(self) -> int:
        return self.memory.total()


@dataclass(frozen=True)
class _BlankSource:
    description: Description
    dtypes: Mapping[str, torch.dtype]

    def read(self, name: str, box: Box) -> torch.Tensor:
        return torch.empty(box_shape(box), dtype=self.dtypes[name])


def stored_dtype(description: Description) -> torch.dtype:
    config = description.assets.settings("config.json")
    dtype: torch.dtype = getattr(
        torch, config.get("dtype") or config.get("torch_dtype") or "bfloat16"
    )
    return dtype


def simulate(
    config: Config, source: Description, spec: ModelSpec, ranks: int, samples: Sequence[Sample]
) -> Simulation:
    """`samples` is a full micro-batch. Compilation is left out, and offload applied afterwards."""
    offload, defers = config.mesh.cpu_offload, defers_all_reduce(config.mesh)
    train = replace(config.train, compile=False, precision=config.train.precision or "bf16")
    config = replace(config, train=train, mesh=replace(config.mesh, cpu_offload=False))
    per_rank = -(-train.batch_size * config.mesh.tp // ranks)
    rounds = -(-per_rank // train.micro_batch_size)
    blank = _BlankSource(source, dict.fromkeys(tensor_shapes(spec), stored_dtype(source)))
    lora = plan_lora(config, spec, source.spec)
    micro = pack_micro_batch(samples[:per_rank], spec, ((1,) * 3, (0,) * 3), encoder_runs=False)

    trace = Trace()
    with _fake_world(config, ranks) as world, ExitStack() as modes:
        outline = outline_model(config, spec, blank.dtypes, lora, world)
        fake = modes.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
        model = allocate(outline, config, world)
        optimizer = build_optimizer(model.trainable, spec, config.optimizer)
        weights = list(model.weights.values())
        state = list(optimizer_state(optimizer, model.trainable).values())
        trace.label(weights, "parameters")
        trace.label(state, "optimizer")
        modes.enter_context(trace.recording())
        if train.precision == "bf16":
            modes.enter_context(patch.object(F, "rms_norm", _as_the_gpu_kernel))
        # Every other tensor is copied straight into its shard.
        load_weights(
            blank, spec, {name: model.weights[name] for name in family_of(spec).position_tables}
        )
        trace.work.clear()
        micro = replace(micro, inputs=map_tensors(micro.inputs, fake.from_tensor))
        step.accumulate_gradients(model, [micro], 1, world)
        work = Counter({name: amount * rounds for name, amount in trace.work.items()})
        step.clip_gradients(model, config.optimizer.max_grad_norm)
        step.update_weights(optimizer, 1.0)

        trace.label(weights, "parameters")  # FSDP has moved uneven shards into padded storage
        trace.label((weight.grad for weight in weights if weight.grad is not None), "gradients")
        if defers:
            work["all_reduce"] -= (rounds - 1) * trace.total(["gradients"])
        saved = model.resumable(lora).values()
        return Simulation(
            # Every round but the first finds the gradients already there.
            memory=trace.peak(always=["gradients"] * (rounds > 1), never=SHARDED_STATE * offload),
            host_bytes=trace.total(["gradients", "optimizer"])
            + trace.total(SHARDED_STATE * offload),
            work=work,
            trainable_parameters=sum(weight.numel() for weight in model.trainable.values()),
            checkpoint_bytes=sum(t.numel() * t.element_size() for t in (*saved, *state)),
        )


def _as_the_gpu_kernel(
    x: torch.Tensor, shape: torch.Size, scale: torch.Tensor, eps: float
) -> torch.Tensor:
    """CUDA's RMSNorm keeps for backward what LayerNorm does. The CPU's keeps fp32 copies too."""
    return F.layer_norm(x, shape, scale, None, eps)


@contextmanager
def _fake_world(config: Config, ranks: int) -> Iterator[World]:
    dist.init_process_group("fake", rank=0, world_size=ranks)
    try:
        yield World.of_process_group(config.mesh, torch.device("cpu"))
    finally:
        dist.destroy_process_group()
