"""A plan's figures, as JSON and as text."""

from math import prod
from typing import Any

from checkpoint.families import family_of, tensor_shapes
from checkpoint.opening import describe
from checkpoint.spec import ModelSpec
from tiletune.config import Config
from tiletune.errors import UserError
from tiletune.parallel.world import check_mesh
from tiletune.planning.advice import find_fit, usable_bytes
from tiletune.planning.simulation import Simulation, simulate, stored_dtype
from tiletune.planning.workload import choose_workload
from tiletune.training.preflight import target_of


def make_plan(
    config: Config,
    gpus: int,
    gpus_per_node: int = 8,
    gpu_bytes: float | None = None,
    tokens: int | None = None,
    images: int | None = None,
) -> dict[str, Any]:
    if config.lora.adapter:
        raise UserError("A plan cannot read lora.adapter. Give its lora.rank and lora.targets.")
    source = describe(config.checkpoint.path)
    target = target_of(source, config.model)
    spec, ranks = target.spec, (gpus, min(gpus, gpus_per_node))
    check_mesh(config.mesh, spec, *ranks)
    workload = choose_workload(config, target, tokens, images)

    def run(settings: Config) -> Simulation:
        samples = workload.samples[: settings.train.micro_batch_size]
        return simulate(settings, source, spec, gpus, samples)

    result = run(config)
    plan = {
        "gpus": gpus,
        "mesh": {
            "replicate": config.mesh.replicate,
            "shard": gpus // (config.mesh.replicate * config.mesh.tp),
            "tp": config.mesh.tp,
        },
        "micro_batch": workload.explanation,
        "parameters": _count(source.spec),
        "parameters_after_resize": _count(spec),
        "trainable_parameters": result.trainable_parameters,
        "peak_bytes_per_rank": result.peak_bytes,
        "peak_bytes_by_kind": dict(result.memory.most_common()),
        "host_bytes_per_rank": result.host_bytes,
        "flops_per_step": result.work["flops"] * gpus,
        "traffic_bytes_per_rank": {
            k: v for k, v in result.work.items() if k != "flops" and gpus > 1
        },
        "checkpoint_bytes": result.checkpoint_bytes,
        "export_bytes": _count(spec) * stored_dtype(source).itemsize,
    }
    if gpu_bytes is not None:
        budget = usable_bytes(gpu_bytes)
        fits = result.peak_bytes <= budget
        found = None if fits else find_fit(config, spec, ranks, budget, result, run)
        suggestion = found and {"overrides": found[0], "peak_bytes_per_rank": found[1].peak_bytes}
        plan |= {"usable_bytes": budget, "fits": fits, "suggestion": suggestion}
    return plan


def plan_facts(plan: dict[str, Any]) -> dict[str, str]:
    resized = plan["parameters_after_resize"]
    facts = {
        "mesh": "replicate {replicate} x FSDP {shard} x TP {tp}".format(**plan["mesh"]),
        "micro-batch": plan["micro_batch"],
        "parameters": f"{plan['parameters']:,}"
        + f", {resized:,} after the resize" * (resized != plan["parameters"]),
        "trainable": f"{plan['trainable_parameters']:,}",
        "peak per GPU": _size(plan["peak_bytes_per_rank"]),
        **{f"  {kind}": _size(size) for kind, size in plan["peak_bytes_by_kind"].items()},
        "host, per rank": _size(plan["host_bytes_per_rank"]),
        "work per step": f"{plan['flops_per_step'] / 1e12:,.4g} TFLOP over all GPUs",
        "traffic per step": ", ".join(
            f"{name} {_size(size)}" for name, size in plan["traffic_bytes_per_rank"].items()
        )
        or "none",
        "checkpoint": _size(plan["checkpoint_bytes"]),
        "export": _size(plan["export_bytes"]),
    }
    if "fits" in plan:
        facts["fits"] = (
            f"{'yes' if plan['fits'] else 'no'}: {_size(plan['usable_bytes'])} is usable"
        )
    if suggestion := plan.get("suggestion"):
        peak = _size(suggestion["peak_bytes_per_rank"])
        facts["this fits"] = f"{' '.join(suggestion['overrides'])} ({peak})"
    elif plan.get("fits") is False:
        facts["this may fit"] = "more GPUs, lora.rank=16, or a lower data.max_tokens or tile size"
    return facts


def _count(spec: ModelSpec) -> int:
    """As transformers counts."""
    return sum(map(prod, tensor_shapes(family_of(spec).in_hf_layout(spec)).values()))


def _size(size: int) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{size / 2**20:,.1f} MiB"
