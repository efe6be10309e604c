"""Load, resize, train, save and reload: on NCCL if there are 2 GPUs, and on gloo otherwise."""

import math
import shutil

import pytest
import torch

from tests.support.oracle import encode, load_transformers, read_rows, token_mean_loss
from tests.support.runs import (
    ROWS,
    metrics,
    overrides,
    run_command,
    run_recipe,
    stored_tensors,
    torchrun_command,
    write_dataset,
)

CASES = {
    "FSDP": ("mesh.tp=1",),
    "TP": ("mesh.tp=2",),
    "LoRA with offload": ("lora.rank=2", "mesh.cpu_offload=true"),
}


@pytest.mark.parametrize("case", CASES)
def test_resize_train_save_and_reload(ranks, tiny, tmp_path, case):
    data, output = write_dataset(tmp_path / "data", tile_size=70), tmp_path / "run"
    settings = ("model.tile_size=70", "train.steps=4", "checkpoint.every=2", "data.workers=1")
    exact = ("train.precision=fp32", "train.deterministic=true", f"train.batch_size={len(ROWS)}")
    pairs = overrides(tiny(), data, output, *settings, *exact, *CASES[case])
    ranks(2, gpus=True).run(run_recipe, [*pairs, f"validation.path={data}"])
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
    ranks(2, gpus=True).run(run_recipe, [*pairs, f"validation.path={data}"])
    assert metrics(output, "loss") == losses
    torch.testing.assert_close(stored_tensors(output / "final"), weights, atol=0, rtol=0)


def test_the_readme_command_runs_under_torchrun_and_prints_no_warning(tiny, tmp_path):
    data = write_dataset(tmp_path / "data é (1)")
    pairs = [f"checkpoint.path={tiny()}", f"data.path={data}", f"output_dir={tmp_path / 'run'}"]
    pairs += ["model.tile_size=70", "mesh.tp=2", "train.steps=2", "train.precision=bf16"]
    pairs += ["train.trainable=[encoder,fusion,decoder]"]
    done = run_command(torchrun_command(2, pairs), gpus_needed=2)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.count("4 tiles of 28 px -> 4 tiles of 70 px") == 1
    assert all(map(math.isfinite, metrics(tmp_path / "run", "grad_norm")))
