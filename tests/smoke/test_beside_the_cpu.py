"""What a GPU computes, beside what CPU ranks compute from the same keys."""

import shutil
import sys

import pytest
import torch

from tests.smoke.test_whole_runs import CASES
from tests.support.runs import RECIPE, metrics, overrides, run_command, run_recipe, write_dataset
from tests.support.versions import shards_4_bits
from tests.training.test_qlora import QLORA, WIDE
from tiletune.builder.model import PRECISIONS

pytestmark = pytest.mark.skipif(
    not torch.cuda.is_available(), reason="needs a GPU, and scripts/check_gpus.py runs it"
)
EVERY_PART = "train.trainable=[encoder,fusion,decoder]"


@pytest.fixture
def curve(ranks, tmp_path):
    """`curve(source, data, size, *keys, gpus=...)` is four losses, then four gradient norms."""

    def run(source, data, size, *keys, gpus, precision="fp32"):
        output, steps = tmp_path / f"{gpus}-{precision}", "train.steps=4"
        pairs = overrides(source, data, output, *keys, steps, f"train.precision={precision}")
        ranks(size, gpus).run(run_recipe, pairs)
        return metrics(output, "loss") + metrics(output, "grad_norm")

    return run


@pytest.mark.parametrize("case", CASES)
def test_the_curve_is_the_cpus(curve, tiny, tmp_path, case):
    source = tiny(dtype=torch.bfloat16, vision={"attention_heads": 2})
    data = write_dataset(tmp_path / "data", tile_size=70)
    job = (source, data, *CASES[case], "model.tile_size=70")
    expected = curve(*job, gpus=False)
    assert curve(*job, gpus=True) == pytest.approx(expected, abs=1e-4, rel=0)
    # Losses alone: the gates' gradients are poor in bf16, on any device.
    losses = curve(*job, gpus=True, precision="bf16")[:4]
    assert losses == pytest.approx(expected[:4], rel=torch.finfo(torch.bfloat16).eps)


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("idefics3", (1, "model.tile_size=24", "model.max_tiles=4", "lora.rank=2")),
        ("llava", (2, "model.tile_size=42", "mesh.tp=2")),
        ("gemma3", (2, "model.tile_size=84")),
        ("qwen3_vl", (2, "model.max_pixels=1500", "mesh.tp=2")),
    ],
)
def test_so_is_another_familys(curve, model_of, tmp_path, family, keys):
    job = (model_of(family), write_dataset(tmp_path / "data"), *keys, EVERY_PART)
    assert curve(*job, gpus=True) == pytest.approx(curve(*job, gpus=False), abs=1e-4, rel=0)


@pytest.mark.parametrize(
    ("size", "tp", "precision"),
    [
        (1, 1, "fp32"),
        (1, 1, "fp16"),
        (2, 2, "bf16"),
        pytest.param(2, 1, "bf16", marks=shards_4_bits),
    ],
)
def test_nf4_follows_the_cpu_and_resumes(ranks, tiny, tmp_path, size, tp, precision):
    data, source = write_dataset(tmp_path / "data", tile_size=70), tiny(**WIDE)
    keys = (*QLORA, "model.tile_size=70", "train.steps=4", "checkpoint.every=2")
    cpu, output = tmp_path / "cpu", tmp_path / "gpu"
    ranks(1).run(run_recipe, overrides(source, data, cpu, *keys))
    more = (f"mesh.tp={tp}", f"train.precision={precision}", "train.micro_batch_size=auto")
    pairs = overrides(source, data, output, *keys, *more, "train.deterministic=true")
    ranks(size, gpus=True).run(run_recipe, pairs)
    losses, eps = metrics(output, "loss"), torch.finfo(PRECISIONS[precision]).eps
    assert losses == pytest.approx(metrics(cpu, "loss"), abs=1e-4, rel=eps)
    for name in ("checkpoints/step-4", "final"):
        shutil.rmtree(output / name)
    ranks(size, gpus=True).run(run_recipe, pairs)
    assert metrics(output, "loss") == losses


def test_eval_gives_the_cpus_replies(tiny, tmp_path):
    data, results = write_dataset(tmp_path), []
    for gpus in (None, 1):
        output = tmp_path / f"eval-{gpus}"
        command = [sys.executable, RECIPE.with_name("command.py"), "eval", "--max-new-tokens=8"]
        pairs = overrides(tiny(), data, output, "train.precision=fp32")
        done = run_command([*command, "--nproc-per-node=1", *pairs], gpus_needed=gpus)
        assert (done.returncode, done.stderr) == (0, "")
        results.append((output / "predictions.jsonl").read_text())
    assert results[0] == results[1]
