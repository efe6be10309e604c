"""A plan's figures, as JSON and as text."""

from collections import Counter
from contextlib import suppress
from math import inf, prod
from typing import Any

from checkpoint.errors import ExpectedError
from checkpoint.keys import EMBEDDING
from checkpoint.open import describe, describe_gated
from checkpoint.scale_factor import described_at
from checkpoint.source import Description
from checkpoint.spec import ModelSpec
from tiletune.autotune.device import usable_bytes
from tiletune.autotune.hardware import GPUS
from tiletune.autotune.memory import MemoryModel
from tiletune.autotune.workload import choose_workload
from tiletune.builder.preflight import target_of
from tiletune.builder.quantize import check_trainable
from tiletune.config.schema import Config
from tiletune.distributed.mesh import check_mesh
from tiletune.errors import UserError
from tiletune.models.registry import family_of, tensor_shapes
from tiletune.tools.plan.search import Job, find_faster, find_fit, stored_dtype

# Pinned memory rounds each tensor up to a power of two, which adds about this much to a Llama.
_PINNED = 1.25


def make_plan(
    config: Config,
    gpus: int,
    gpus_per_node: int = 8,
    gpu_bytes: float | None = None,
    tokens: int | None = None,
    images: int | None = None,
    gpu_model: str = "h100",
) -> dict[str, Any]:
    job = job_of(config, gpus, gpus_per_node, tokens, images, gpu_model)
    source, spec, workload = job.source, job.spec, job.workload
    budget = usable_bytes(job.gpu.gibibytes * 2**30 if gpu_bytes is None else gpu_bytes, gpus)
    step_config = job.step_config(config, budget)
    peak, step, weights = job.peak(step_config), job.step(step_config), step_config.memory.weights
    host, frozen = _host_bytes(job, step_config.memory), int(weights.frozen_bytes)
    fullest, rows_of_peak = job.fullest(step_config)
    steps = config.train.steps
    if steps is None and workload.dataset_rows:
        steps = config.train.epochs * -(-workload.dataset_rows // config.train.batch_size)
    seconds, reference_steps = job.seconds(step_config), 0.0
    if config.train.objective == "dpo" and steps:  # the reference model's pass over one epoch
        rows = workload.dataset_rows or inf
        reference_steps = min(steps, rows / config.train.batch_size) * step.forward_share()
    plan = {
        "gpus": gpus,
        "mesh": {
            "replicate": config.mesh.replicate,
            "shard": step_config.memory.shards,
            "tp": config.mesh.tp,
        },
        "micro_batch": f"{fullest.micro_batch_size} x {rows_of_peak.explanation}",
        "activation_checkpointing": str(fullest.memory.checkpointing),
        "cuda_graphs": step_config.cuda_graphs,
        "parameters": _count(source.spec),
        "parameters_after_resize": _count(spec),
        "trainable_parameters": weights.trained,
        "peak_bytes_per_rank": peak.total(),
        "peak_bytes_by_kind": dict(peak.most_common()),
        "host_bytes_per_rank": host.total(),
        "host_bytes_by_kind": dict(host.most_common()),
        "flops_per_step": int(step.flops() * gpus),
        "traffic_bytes_per_rank": step.traffic_bytes(),
        "gpu_model": gpu_model,
        "estimated_seconds_per_step": seconds,
        "estimated_seconds_by_kind": {k: v for k, v in step.seconds(job.gpu).items() if v},
        "estimated_seconds": None if steps is None else (steps + reference_steps) * seconds,
        "checkpoint_bytes": 12 * weights.trained + (0 if config.lora.is_on else frozen),
        "export_bytes": _count(spec) * stored_dtype(source).itemsize,
    }
    if gpu_bytes is not None:
        fits = peak.total() <= budget
        found = (find_faster if fits else find_fit)(job, config, budget)
        plan |= {"usable_bytes": budget, "fits": fits, "suggestion": None, "faster": None}
        plan["faster" if fits else "suggestion"] = found and found._asdict()
    return plan


def job_of(
    config: Config,
    gpus: int,
    gpus_per_node: int = 8,
    tokens: int | None = None,
    images: int | None = None,
    gpu_model: str = "h100",
) -> Job:
    if config.lora.adapter:
        raise UserError("A plan cannot read lora.adapter. Give its lora.rank and lora.targets.")
    source = _describe(config)
    check_trainable(config, source)
    target = target_of(source, config)
    spec, ranks = target.spec, (gpus, min(gpus, gpus_per_node))
    check_mesh(config.mesh, spec, *ranks)
    workload = choose_workload(config, target, tokens, images)
    return Job(source, spec, workload, *ranks, GPUS[gpu_model])


def _host_bytes(job: Job, memory: MemoryModel) -> Counter[str]:
    config, stored, state = memory.config, stored_dtype(job.source).itemsize, memory.state_by_kind()
    sizes = {name: prod(shape) for name, shape in tensor_shapes(job.spec).items()}
    host = {"loading": stored * max(sizes.values()) / memory.shards / config.mesh.tp}
    if memory.weights.packed and not job.spec.tied_head:
        host["embedding"] = stored * sizes[EMBEDDING]
    if config.mesh.cpu_offload:
        pinned = _PINNED * (state["parameters"] + state["gradients"])
        host["offloaded"] = pinned + state["optimizer"]
    if config.checkpoint.every:
        host["saving"] = state["gradients"] + state["optimizer"]
    return +Counter({kind: int(size) for kind, size in host.items()})


def plan_facts(plan: dict[str, Any]) -> dict[str, str]:
    parameters = f"{plan['parameters']:,}"
    if (resized := plan["parameters_after_resize"]) != plan["parameters"]:
        parameters += f", {resized:,} after the resize"
    traffic = (f"{name} {_size(size)}" for name, size in plan["traffic_bytes_per_rank"].items())
    facts = {
        "mesh": "replicate {replicate} x FSDP {shard} x TP {tp}".format(**plan["mesh"]),
        "micro-batch": plan["micro_batch"],
        "checkpointing": plan["activation_checkpointing"],
        "CUDA graphs": "on" if plan["cuda_graphs"] else "off",
        "parameters": parameters,
        "trainable": f"{plan['trainable_parameters']:,}",
        "peak per GPU": _size(plan["peak_bytes_per_rank"]),
        **{f"  {kind}": _size(size) for kind, size in plan["peak_bytes_by_kind"].items()},
        "host, per rank": _size(plan["host_bytes_per_rank"]),
        **{f"  {kind}": _size(size) for kind, size in plan["host_bytes_by_kind"].items()},
        "work per step": f"{plan['flops_per_step'] / 1e12:,.4g} TFLOP over all GPUs",
        "traffic per step": ", ".join(traffic) or "none",
        "estimated time": _estimate(plan),
        "checkpoint": _size(plan["checkpoint_bytes"]),
        "export": _size(plan["export_bytes"]),
    }
    if "fits" in plan:
        verdict = "yes" if plan["fits"] else "no"
        facts["fits"] = f"{verdict}: {_size(plan['usable_bytes'])} is usable"
    if advice := plan.get("suggestion") or plan.get("faster"):
        peak, seconds = _size(advice["peak_bytes_per_rank"]), advice["estimated_seconds_per_step"]
        facts["this is faster" if plan["fits"] else "this fits"] = (
            f"{' '.join(advice['overrides'])} ({peak}, about {_time(seconds)} a step)"
        )
    elif plan.get("fits") is False:
        facts["this may fit"] = "more GPUs, or a lower data.max_tokens or resolution"
    return facts


def _describe(config: Config) -> Description:
    """A gated model's sizes are built in. Its files are needed only to tokenize data.path."""
    model = describe_gated(config.checkpoint.path)
    if model is None:
        model = describe(config.checkpoint.path)
    elif config.data.path:
        with suppress(ExpectedError):
            model = describe(config.checkpoint.path)
    return described_at(model, config.model.scale_factor)


def _estimate(plan: dict[str, Any]) -> str:
    parts = ", ".join(f"{k} {_time(v)}" for k, v in plan["estimated_seconds_by_kind"].items())
    text = f"{_time(plan['estimated_seconds_per_step'])} a step ({parts})"
    if plan["estimated_seconds"] is not None:
        text += f", and {_time(plan['estimated_seconds'])} for the run"
    return f"{text}, from the data sheet of the {plan['gpu_model'].upper()}"


def _time(seconds: float) -> str:
    unit, length = ("h", 3600) if seconds >= 5400 else ("min", 60) if seconds >= 90 else ("s", 1)
    return f"{float(f'{seconds / length:.2g}'):g} {unit}"


def _count(spec: ModelSpec) -> int:
    """The number of parameters, as transformers counts them."""
    return sum(map(prod, tensor_shapes(family_of(spec).in_hf_layout()).values()))


def _size(size: int) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{size / 2**20:,.1f} MiB"
