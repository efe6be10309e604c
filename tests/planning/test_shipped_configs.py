"""Each shipped config, at its real size and rank count, on fake tensors and with no gated file."""

import json
import re
from importlib.resources import files

import pytest
import torch
from transformers import MllamaConfig, MllamaForConditionalGeneration

from checkpoint.open import describe, describe_gated
from tests.support.qwen3_vl import released_config
from tests.support.released import write_released_config
from tests.support.simulation import simulate_job
from tests.support.slow import slow
from tiletune.config.load import compose_config
from tiletune.tools.plan.report import job_of, make_plan

CASES = [
    pytest.param(entry.name.removesuffix(".yaml"), int(gpus), int(gigabytes), marks=marks)
    for entry in sorted(files("tiletune.configs").iterdir())
    if entry.name[0].isdigit()
    for gpus, gigabytes in re.findall(r"(\d+) GPUs? of (\d+) GB", entry.read_text())
    for marks in [[slow] * (entry.name == "90b_qlora.yaml")]
]
RELEASED_COUNTS = {"11b": 10_670_220_835, "90b": 88_593_355_323}


@pytest.mark.parametrize(("name", "gpus", "gigabytes"), CASES)
def test_it_resizes_trains_and_fits_the_hardware_it_names(name, gpus, gigabytes):
    config, is_small_card = compose_config([], name), name == "11b_qlora"
    # Those that keep the released size must have room for one that is a little larger.
    config.model.tile_size = config.model.tile_size or (560 if is_small_card else 574)
    plan = make_plan(
        config, gpus, gpu_bytes=gigabytes * 2**30, tokens=512 if is_small_card else None
    )
    job = job_of(config, gpus, tokens=512 if is_small_card else None)
    simulated = simulate_job(job, job.step_config(config, plan["usable_bytes"]))
    print(json.dumps(plan, indent=2))
    assert 0.99 <= plan["peak_bytes_per_rank"] / simulated.peak_bytes <= 1.2
    assert plan["host_bytes_per_rank"] == pytest.approx(simulated.host.total(), rel=0.1)
    assert plan["checkpoint_bytes"] == pytest.approx(simulated.checkpoint_bytes, rel=0.02)
    assert plan["flops_per_step"] / gpus == pytest.approx(simulated.work["flops"], rel=0.2)
    assert plan["fits"]
    assert plan["parameters"] == RELEASED_COUNTS[name[:3]]
    if is_small_card:
        config.train.micro_batch_size, config.train.activation_checkpointing = 1, "full"
        assert (
            simulate_job(job, job.step_config(config, plan["usable_bytes"])).peak_bytes
            <= 8.5 * 2**30
        )
    else:
        assert plan["parameters_after_resize"] > plan["parameters"]


@pytest.mark.parametrize(
    "name", ["gemma3_4b_lora", "gemma3_4b_qlora", "qwen3_vl_8b_lora", "qwen3_vl_8b_qlora"]
)
def test_so_do_those_of_the_other_families_with_the_longest_row(tmp_path, name):
    keys = [f"checkpoint.path={released_config(tmp_path)}"] if name.startswith("qwen") else []
    [gigabytes] = re.findall(
        r"1 GPU of (\d+) GB", (files("tiletune.configs") / f"{name}.yaml").read_text()
    )
    config = compose_config(keys, name)
    plan, job = make_plan(config, 1, gpu_bytes=int(gigabytes) * 2**30), job_of(config, 1)
    simulated = simulate_job(job, job.step_config(config, plan["usable_bytes"]))
    assert plan["fits"]
    assert 0.99 <= plan["peak_bytes_per_rank"] / simulated.peak_bytes <= 1.2


@pytest.mark.parametrize("size", RELEASED_COUNTS)
def test_the_sizes_that_stand_in_for_gated_files_are_those_of_transformers(tmp_path, size):
    folder = write_released_config(tmp_path, size)
    known = describe_gated(f"meta-llama/Llama-3.2-{size.upper()}-Vision-Instruct")
    assert known.spec == describe(str(folder)).spec
    with torch.device("meta"):
        reference = MllamaForConditionalGeneration(MllamaConfig.from_pretrained(folder))
    assert reference.num_parameters() == RELEASED_COUNTS[size]
