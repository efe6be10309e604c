import math
import shutil

import pytest
import torch

from checkpoint.open import describe_gated
from tests.support.runs import metrics, overrides, run_recipe, stored_tensors, write_dataset
from tiletune.builder.model import compute_dtype
from tiletune.config.schema import Config
from tiletune.training import step_runner
from tiletune.training.resume.state import Progress


def run_with_an_overflowing_scale(pairs):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(step_runner, "_INITIAL_SCALE", 2.0**22)
        run_recipe(pairs)


def test_fp16_loses_no_step_tracks_fp32_and_resumes_with_its_scale(ranks, tiny, tmp_path):
    source, data = tiny(dtype=torch.bfloat16), write_dataset(tmp_path / "data")
    keys = ("lora.rank=2", "train.trainable=[encoder,fusion,decoder]", "train.steps=4")
    exact, output = tmp_path / "fp32", tmp_path / "fp16"
    ranks(2).run(run_recipe, overrides(source, data, exact, *keys))
    pairs = overrides(source, data, output, *keys, "train.precision=fp16", "checkpoint.every=2")
    ranks(2).run(run_with_an_overflowing_scale, pairs)
    scales, losses = metrics(output, "loss_scale"), metrics(output, "loss")
    assert 2**16 != scales[2] <= scales[0] < 2**22 and not any(metrics(output, "skipped"))
    assert losses == pytest.approx(metrics(exact, "loss"), rel=2**-10)  # fp16's precision
    assert metrics(output, "grad_norm") == pytest.approx(metrics(exact, "grad_norm"), rel=0.01)
    # Held in fp16, the smallest of its values have lost bits that the export still has.
    key = "language_model.lm_head.weight"
    final, stored = stored_tensors(output / "final"), stored_tensors(source)
    assert torch.equal(final[key], stored[key])

    shutil.rmtree(output / "checkpoints" / "step-4")
    shutil.rmtree(output / "final")
    ranks(2).run(run_recipe, pairs)  # a fresh scale would be another
    assert (metrics(output, "loss_scale"), metrics(output, "loss")) == (scales, losses)
    torch.testing.assert_close(stored_tensors(output / "final"), final, atol=0, rtol=0)


def test_the_scale_doubles_after_steady_steps_and_is_kept_when_the_loss_overflows():
    progress = Progress(loss_scale=8.0, steps_at_loss_scale=1999)
    scale = step_runner.LossScale.of(progress, torch.float16)
    assert not scale.lower_after(loss=math.inf, grad_norm=math.nan)
    scale.record(progress)
    assert (progress.loss_scale, progress.steps_at_loss_scale) == (16, 0)


@pytest.mark.parametrize(
    ("model", "native", "dtype"),
    [
        ("meta-llama/Llama-3.2-11B-Vision-Instruct", True, torch.bfloat16),
        ("meta-llama/Llama-3.2-11B-Vision-Instruct", False, torch.float16),
        ("google/gemma-3-4b-it", True, torch.bfloat16),
        ("google/gemma-3-4b-it", False, torch.float32),
    ],
)
def test_a_gpu_that_only_emulates_bf16_gets_fp16_unless_the_model_overflows_it(
    monkeypatch, model, native, dtype
):
    def supported(including_emulation=True):
        return native or including_emulation

    monkeypatch.setattr("torch.cuda.is_bf16_supported", supported)
    assert compute_dtype(Config(), describe_gated(model).spec, torch.device("cuda")) == dtype
