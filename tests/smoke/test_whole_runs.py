"""Load, resize, train, save and reload: on NCCL if there is a GPU, and on gloo otherwise."""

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

# What torchrun's store says on a machine with no network.
NO_NAME_SERVER = "[c10d] The hostname of the client socket cannot be retrieved"
CASES = {
    "FSDP": (2, "mesh.tp=1"),
    "TP": (2, "mesh.tp=2"),
    "LoRA with offload": (2, "lora.rank=2", "mesh.cpu_offload=true"),
}
if torch.cuda.is_available():  # on the CPU, tests/training covers these
    CASES = {
        "one rank": (1, "train.trainable=[encoder,fusion,decoder]"),
        "one rank with offload": (1, "mesh.cpu_offload=true"),
        "one rank with LoRA": (1, "lora.rank=2", "train.activation_checkpointing=full"),
        **CASES,
        "HSDP": (2, "mesh.replicate=2"),
    }


@pytest.mark.parametrize("case", CASES)
def test_resize_train_save_and_reload(ranks, tiny, tmp_path, case):
    data, output = write_dataset(tmp_path / "data", tile_size=70), tmp_path / "run"
    settings = ("model.tile_size=70", "train.steps=4", "checkpoint.every=2", "data.workers=1")
    exact = ("train.precision=fp32", "train.deterministic=true", f"train.batch_size={len(ROWS)}")
    size, *mesh = CASES[case]
    # Layer 0 is no cross layer, as in the releases: transformers 5.17 counts past tokens in it.
    source = tiny(text={"cross_attention_layers": [1, 3]})
    pairs = overrides(source, data, output, *settings, *exact, *mesh)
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


def test_the_readme_command_runs_under_torchrun_and_prints_no_warning(shallow, tmp_path):
    data = write_dataset(tmp_path / "data é (1)")
    pairs = [f"checkpoint.path={shallow()}", f"data.path={data}", f"output_dir={tmp_path / 'run'}"]
    size = 1 if torch.cuda.device_count() == 1 else 2
    pairs += ["model.tile_size=70", f"mesh.tp={size}", "train.steps=2", "train.precision=bf16"]
    pairs += ["train.trainable=[encoder,fusion,decoder]"]
    done = run_command(torchrun_command(size, pairs), gpus_needed=size)
    said = [line for line in done.stderr.splitlines() if NO_NAME_SERVER not in line]
    assert (done.returncode, said) == (0, [])
    assert done.stdout.count("4 tiles of 28 px -> 4 tiles of 70 px") == 1
    assert all(map(math.isfinite, metrics(tmp_path / "run", "grad_norm")))
