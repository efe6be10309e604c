"""The formulas behind `auto` and the time estimate, held to the simulation at the 11B's widths."""

from dataclasses import replace

import pytest
import torch

from checkpoint.open import describe_gated
from tests.support.simulation import SHARDED_STATE, simulate_job
from tiletune.autotune.device import usable_bytes
from tiletune.autotune.hardware import GPUS
from tiletune.autotune.workload import choose_workload
from tiletune.config.load import compose_config
from tiletune.tools.plan.search import Job

FULL, SELECTIVE = (f"train.activation_checkpointing={mode}" for mode in ("full", "selective"))
CASES = {
    "11b_qlora": (1, FULL, "train.micro_batch_size=4"),
    "11b_lora": (8, "train.activation_checkpointing=false", "train.micro_batch_size=1"),
    "11b_full": (8, "mesh.tp=2", SELECTIVE, "train.micro_batch_size=2"),
    "11b_high_resolution": (
        *(8, "train.activation_checkpointing=keep_attention", "train.micro_batch_size=1"),
    ),
    "11b_lora_offload": (1, FULL, "train.micro_batch_size=1"),
    "90b_lora": (1, "train.trainable=[decoder]", "train.micro_batch_size=4"),
}


def eager(job, config):
    return job.step_config(replace(config, train=replace(config.train, cuda_graphs=False)), 2**40)


def job_of(config, ranks, shallow=True):
    source = describe_gated(config.checkpoint.path)
    if shallow:
        text = replace(source.spec.text, layers=3, cross_layers=(1,))
        vision = replace(source.spec.vision, layers=4, global_layers=1, taps=(0, 1, 2, 3))
        source = replace(source, spec=replace(source.spec, text=text, vision=vision))
    workload = choose_workload(config, source, tokens=512, images=1)
    return Job(source, source.spec, workload, ranks, min(ranks, 8), GPUS["h100"])


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float32])
def test_memory_counts_a_lone_ranks_16_bit_copies(monkeypatch, stored):
    for module in ("tiletune.tools.plan.search", "tests.support.simulation"):
        monkeypatch.setattr(f"{module}.stored_dtype", lambda _: stored)
    keys = ["train.trainable=[fusion]", "mesh.reshard_after_forward=false"]
    config = compose_config([*keys, "train.micro_batch_size=1"], "11b_full")
    job = job_of(config, 1)
    simulated, weights = simulate_job(job, eager(job, config)), job.memory(config).weights
    with_copies = weights.frozen_bytes + 2 * weights.frozen_in_fp32 + (4 + 2) * weights.trained
    assert simulated.memory["parameters"] == pytest.approx(with_copies, rel=0.05)
    state = sum(simulated.memory[kind] for kind in SHARDED_STATE)
    assert 1 <= job.memory(config).fixed_bytes() / state <= 1.15
    assert 1 <= job.peak(eager(job, config)).total() / simulated.peak_bytes <= 1.7


@pytest.mark.parametrize("name", CASES)
def test_memory_errs_on_the_high_side_and_work_is_near(name):
    ranks, *keys = CASES[name]
    config = compose_config(keys, name)
    job = job_of(config, ranks)
    simulated, step = simulate_job(job, eager(job, config)), job.step(eager(job, config))
    assert 1 <= job.peak(eager(job, config)).total() / simulated.peak_bytes <= 1.7
    assert step.flops() == pytest.approx(simulated.work["flops"], rel=0.1)
    if ranks > 1:
        moved = simulated.work["all_gather"] + simulated.work["reduce_scatter"]
        assert sum(step.fsdp_bytes().values()) == pytest.approx(moved, rel=0.25)
    if config.mesh.cpu_offload:
        assert step.offload_bytes()["host_to_device"] > 32 * 0.9 * job.memory(config).gathered_bytes
        assert simulated.memory["communication"] > 0
        assert simulated.host["offloaded"] > job.memory(config).gathered_bytes


def test_keeping_attention_trades_memory_for_flops():
    full, kept = (
        compose_config([f"train.activation_checkpointing={kind}"], "11b_qlora")
        for kind in ("full", "keep_attention")
    )
    job = job_of(full, 1)
    redone, spared = (simulate_job(job, eager(job, config)) for config in (full, kept))
    assert spared.work["flops"] < 0.97 * redone.work["flops"]
    assert spared.peak_bytes > redone.peak_bytes


def test_90b_full_has_the_quickest_of_its_meshes():
    config = compose_config([], "90b_full")
    job = job_of(config, 64, shallow=False)
    meshes = {tp: replace(config, mesh=replace(config.mesh, tp=tp)) for tp in (1, 2, 4, 8)}
    budget = usable_bytes(80 * 2**30, ranks=64)
    seconds = {tp: job.seconds(job.step_config(other, budget)) for tp, other in meshes.items()}
    assert min(seconds, key=seconds.get) == config.mesh.tp
