"""Rank 0 of a run, on fake tensors and a fake process group: load, forward, backward, update."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from unittest.mock import patch

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode

from checkpoint.load import load_weights
from checkpoint.source import Description
from tests.support.tracing import ACTIVATIONS, COMMUNICATION, Trace
from tiletune.autotune.step_config import StepConfig
from tiletune.autotune.workload import samples_per_rank
from tiletune.builder.lora import plan_lora
from tiletune.builder.model import PRECISIONS, allocate, build_on_meta
from tiletune.builder.quantize import unquantized
from tiletune.config.schema import Config
from tiletune.data.batching.micro_batches import pack_micro_batch
from tiletune.data.conversation import MAX_IMAGES
from tiletune.data.sample import Sample, TiledImage
from tiletune.distributed.mesh import World
from tiletune.distributed.parallelize import defers_all_reduce
from tiletune.distributed.shards import Slices, local_tensor, shape_of
from tiletune.models.common import frozen_linear
from tiletune.models.common.padding import next_power_of_two
from tiletune.models.common.sample_packing import map_tensors
from tiletune.models.registry import family_of, tensor_shapes
from tiletune.tools.plan.search import planned_quantization, stored_dtype
from tiletune.training import train_step
from tiletune.training.objectives.dpo import preference_loss
from tiletune.training.objectives.loss import SUPERVISED
from tiletune.training.optimizer import build_optimizer, optimizer_state

SHARDED_STATE = ("parameters", "gradients", "optimizer")
_EMBEDDING = "embedding"


@dataclass(frozen=True)
class Simulation:
    memory: Counter[str]  # bytes by kind, at the device's fullest moment
    host: Counter[str]  # bytes by kind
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

    def read(self, name: str, slices: Slices) -> torch.Tensor:
        return torch.empty(shape_of(slices), dtype=self.dtypes[name])


def simulate(
    setting: StepConfig, source: Description, rows: Mapping[int, Sequence[Sample]]
) -> Simulation:
    """`rows` are a full micro-batch. Compilation is left out."""
    config, footprint = setting.config, setting.memory
    spec, ranks, offload = footprint.spec, footprint.ranks, config.mesh.cpu_offload
    precision = next(name for name, dtype in PRECISIONS.items() if dtype == footprint.dtype)
    train = replace(config.train, compile=False, precision=precision)
    config = replace(config, train=train)
    per_rank = samples_per_rank(train.batch_size, ranks, config.mesh.tp)
    rounds = -(-per_rank // setting.micro_batch_size)
    blank = _BlankSource(source, dict.fromkeys(tensor_shapes(spec), stored_dtype(source)))
    lora = plan_lora(config, spec, source.spec)
    quantized = planned_quantization(config, source)
    micro = pack_micro_batch(rows, spec, ((1,) * 3, (0,) * 3), setting.packing, encoder_runs=False)
    loss = SUPERVISED
    if train.objective == "dpo":
        loss = preference_loss(config, lambda pairs: torch.zeros(len(pairs), 2))

    trace = Trace()
    with _fake_world(config, ranks) as world, ExitStack() as modes:
        outline = build_on_meta(config, spec, blank.dtypes, lora, world, quantized)
        fake = modes.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
        model = allocate(outline, config, world)
        optimizer = build_optimizer(model.trainable, spec, config.optimizer)
        weights, on_host = list(model.weights.values()), model.module.host_weights()
        state = list(optimizer_state(optimizer, model.trainable).values())
        trace.label(weights, "parameters")
        trace.label(model.mixed_precision.copies if model.mixed_precision else (), "parameters")
        trace.label([model.gradients.flat] if model.gradients else (), "gradients")
        trace.label(state, "optimizer")
        modes.enter_context(trace.recording())
        modes.enter_context(patch.object(frozen_linear, "CPU_VALUES_AT_ONCE", math.inf))
        if train.precision != "fp32":
            modes.enter_context(patch.object(F, "rms_norm", _as_the_gpu_kernel))
        # Every other tensor is copied straight into its shard.
        load_weights(
            blank, spec, {name: model.weights[name] for name in family_of(spec).position_tables}
        )
        trace.work.clear()
        micro = map_tensors(micro, fake.from_tensor)
        train_step.accumulate_gradients(model, [micro], 1, world, setting, loss=loss)
        work = Counter({name: amount * rounds for name, amount in trace.work.items()})
        if model.gathers_once:
            work["all_gather"] //= rounds
        train_step.clip_gradients(model, config.optimizer.max_grad_norm)
        train_step.update_weights(optimizer, 1.0)

        trace.label(weights, "parameters")  # FSDP has moved uneven shards into padded storage
        trace.label(on_host, _EMBEDDING)
        trace.label((weight.grad for weight in weights if weight.grad is not None), "gradients")
        if defers_all_reduce(config.mesh):
            work["all_reduce"] -= (rounds - 1) * trace.total(["gradients"])
        saved = model.resumable(lora).values()
        largest_read = max(
            local_tensor(w).numel() for w in unquantized(model.weights, spec, quantized).values()
        )
        # Every round but the first finds the gradients already there.
        always = ["gradients"] * (rounds > 1)
        memory = trace.peak(always, never=(_EMBEDDING, *SHARDED_STATE * offload))
        if offload:  # a shard is copied to the GPU before it is gathered, which no CPU trace shows
            memory[COMMUNICATION] += max(trace.sizes(["parameters"]))
        if setting.cuda_graphs:
            memory["cuda_graphs"] = memory[ACTIVATIONS]
        return Simulation(
            memory=memory,
            host=_host_bytes(trace, config, largest_read * stored_dtype(source).itemsize),
            work=+work,
            trainable_parameters=sum(weight.numel() for weight in model.trainable.values()),
            checkpoint_bytes=sum(t.numel() * t.element_size() for t in (*saved, *state)),
        )


def _host_bytes(trace: Trace, config: Config, largest_read: int) -> Counter[str]:
    host = Counter({_EMBEDDING: trace.total([_EMBEDDING]), "loading": largest_read})
    if config.mesh.cpu_offload:  # the allocator of pinned memory rounds up to powers of two
        pinned = trace.sizes(["parameters", "gradients"])
        host["offloaded"] = sum(map(next_power_of_two, pinned))
        host["offloaded"] += trace.total(["optimizer"])
    if config.checkpoint.every:
        host["saving"] = trace.total(["gradients", "optimizer"])
    return +host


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


def simulate_job(job, setting):
    fullest, workload = job.fullest(setting)
    tile_size, rows = job.spec.vision.tile_size, range(fullest.micro_batch_size)

    def sample(row, side):
        blanks = (TiledImage.blank(tile_size, canvas) for canvas in side.canvases)
        images = [replace(i, content=row * MAX_IMAGES + n) for n, i in enumerate(blanks)]
        return Sample(side.tokens, side.supervised, images)

    copies = {row: [sample(row, side) for side in workload.costliest_samples] for row in rows}
    return simulate(fullest, job.source, copies)
