"""Load, resize, train, save and reload: on NCCL if there is a GPU, and on gloo otherwise."""

import math
import shutil
import sys

import pytest
import torch

from tests.support.oracle import encode, load_transformers, read_rows, token_mean_loss
from tests.support.runs import (
    RECIPE,
    ROWS,
    metrics,
    overrides,
    run_command,
    run_recipe,
    stored_tensors,
    torchrun_command,
    write_dataset,
)
from tests.training.test_qlora import QLORA, WIDE
from tiletune.assembly.building import PRECISIONS

CASES = {
    "FSDP": (2, "mesh.tp=1"),
    "TP": (2, "mesh.tp=2"),
    "LoRA with offload": (2, "lora.rank=2", "mesh.cpu_offload=true"),
}
if torch.cuda.is_available():  # on the CPU, tests/training covers these
    CASES |= {
        "HSDP": (2, "mesh.replicate=2"),
        "one rank": (1, "train.trainable=[encoder,fusion,decoder]"),
        "one rank with offload": (1, "mesh.cpu_offload=true"),
        "one rank with LoRA": (1, "lora.rank=2", "train.activation_checkpointing=full"),
    }
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("case", CASES)
def test_resize_train_save_and_reload(ranks, tiny, tmp_path, case):
    data, output = write_dataset(tmp_path / "data", tile_size=70), tmp_path / "run"
    settings = ("model.tile_size=70", "train.steps=4", "checkpoint.every=2", "data.workers=1")
    exact = ("train.precision=fp32", "train.deterministic=true", f"train.batch_size={len(ROWS)}")
    size, *mesh = CASES[case]
    pairs = overrides(tiny(), data, output, *settings, *exact, *mesh)
    ranks(size, gpus=True).run(run_recipe, [*pairs, f"validation.path={data}"])
    losses, weights = metrics(output, "loss"), stored_tensors(output / "final")
    assert losses[-1] < losses[0]

    model, processor = load_transformers(output / "final")
    rows = read_rows(data)
    loss = token_mean_loss(model, processor, rows).item()
    assert metrics(output, "val_loss") == [pytest.approx(loss, abs=1e-4)]
    messages, images = rows[0]
    inputs = encode(processor, messages[:1], images, prompt=True)
    assert inputs["pixel_values"].shape[-2:] == (70, 70)
    generated = model.generate(**inputs, min_new_tokens=3, max_new_tokens=3)
    assert generated.shape[1] == inputs["input_ids"].shape[1] + 3

    for name in ("checkpoints/step-4", "final"):
        shutil.rmtree(output / name)
    ranks(size, gpus=True).run(run_recipe, [*pairs, f"validation.path={data}"])
    assert metrics(output, "loss") == losses
    torch.testing.assert_close(stored_tensors(output / "final"), weights, atol=0, rtol=0)


@needs_gpu
@pytest.mark.parametrize("case", CASES)
def test_the_curve_on_a_gpu_is_the_cpus(ranks, tiny, tmp_path, case):
    data, (size, *mesh) = write_dataset(tmp_path / "data", tile_size=70), CASES[case]
    checkpoint = tiny(dtype=torch.bfloat16, vision={"attention_heads": 2})
    curves = {}
    for gpus, precision in ((False, "fp32"), (True, "fp32"), (True, "bf16")):
        output = tmp_path / f"{gpus}-{precision}"
        settings = ("model.tile_size=70", "train.steps=4", f"train.precision={precision}", *mesh)
        ranks(size, gpus).run(run_recipe, overrides(checkpoint, data, output, *settings))
        curves[gpus, precision] = metrics(output, "loss") + metrics(output, "grad_norm")
    assert curves[True, "fp32"] == pytest.approx(curves[False, "fp32"], abs=1e-4, rel=0)
    # Losses alone: the gates' gradients are poor in bf16, on any device.
    losses = pytest.approx(curves[False, "fp32"][:4], rel=torch.finfo(torch.bfloat16).eps)
    assert curves[True, "bf16"][:4] == losses


@needs_gpu
@pytest.mark.parametrize(("size", "precision"), [(1, "fp32"), (1, "fp16"), (2, "bf16")])
def test_nf4_on_a_gpu_follows_the_cpu_and_resumes(ranks, tiny, tmp_path, size, precision):
    data, source = write_dataset(tmp_path / "data", tile_size=70), tiny(**WIDE)
    keys = (*QLORA, "model.tile_size=70", "train.steps=4", "checkpoint.every=2")
    cpu, output = tmp_path / "cpu", tmp_path / "gpu"
    ranks(1).run(run_recipe, overrides(source, data, cpu, *keys))
    more = (
        f"train.precision={precision}",
        "train.deterministic=true",
        "train.micro_batch_size=auto",
    )
    pairs = overrides(source, data, output, *keys, *more)
    ranks(size, gpus=True).run(run_recipe, pairs)
    losses, eps = metrics(output, "loss"), torch.finfo(PRECISIONS[precision]).eps
    assert losses == pytest.approx(metrics(cpu, "loss"), abs=1e-4, rel=eps)
    for name in ("checkpoints/step-4", "final"):
        shutil.rmtree(output / name)
    ranks(size, gpus=True).run(run_recipe, pairs)
    assert metrics(output, "loss") == losses


def test_the_readme_command_runs_under_torchrun_and_prints_no_warning(shallow, tmp_path):
    data = write_dataset(tmp_path / "data é (1)")
    pairs = [f"checkpoint.path={shallow()}", f"data.path={data}", f"output_dir={tmp_path / 'run'}"]
    size = 1 if torch.cuda.device_count() == 1 else 2
    pairs += ["model.tile_size=70", f"mesh.tp={size}", "train.steps=2", "train.precision=bf16"]
    pairs += ["train.trainable=[encoder,fusion,decoder]"]
    done = run_command(torchrun_command(size, pairs), gpus_needed=size)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.count("4 tiles of 28 px -> 4 tiles of 70 px") == 1
    assert all(map(math.isfinite, metrics(tmp_path / "run", "grad_norm")))


@needs_gpu
def test_eval_on_a_gpu_gives_the_cpus_replies(tiny, tmp_path):
    data, results = write_dataset(tmp_path), []
    for gpus in (None, 1):
        output = tmp_path / f"eval-{gpus}"
        command = [sys.executable, RECIPE.with_name("command.py"), "eval", "--max-new-tokens=8"]
        pairs = overrides(tiny(), data, output, "train.precision=fp32")
        done = run_command([*command, "--nproc-per-node=1", *pairs], gpus_needed=gpus)
        assert (done.returncode, done.stderr) == (0, "")
        results.append((output / "predictions.jsonl").read_text())
    assert results[0] == results[1]
