"""model.scale_factor, against torch's pooling, transformers and PEFT."""

import pytest
import torch
import torch.nn.functional as F
from peft import PeftModel

import tiletune
from tests.support.comparing import check_model, their_loss
from tests.support.oracle import load_transformers
from tests.support.runs import (
    metrics,
    overrides,
    refusal,
    run_recipe,
    stored_tensors,
    write_dataset,
)
from tiletune.cli import main

PROJECTOR = "model.connector.modality_projection.proj.weight"
RESCALE = ("model.tile_size=12", "model.scale_factor=3", "model.max_tiles=4")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("data"))


@pytest.mark.parametrize("tile_size, scale", [(16, 1), (12, 3), (16, 4)])
def test_the_projector_is_pooled_by_area_and_transformers_runs_the_result(
    idefics3, data, tmp_path, tile_size, scale
):
    base, flags = idefics3("smolvlm"), [f"--tile-size={tile_size}", f"--scale-factor={scale}"]
    main(["convert", str(base), str(tmp_path), "--to=hf", *flags])
    kernel = stored_tensors(base)[PROJECTOR].view(48, 2, 2, 24).permute(0, 3, 1, 2)
    pooled = F.avg_pool2d(F.interpolate(kernel, scale_factor=scale), 2) * (2 / scale) ** 2
    expected = pooled.permute(0, 2, 3, 1).flatten(1)
    torch.testing.assert_close(stored_tensors(tmp_path)[PROJECTOR], expected)
    check_model(tmp_path, data)


@pytest.mark.parametrize("method", [(), ("lora.rank=2",), ("lora.rank=2", "model.quantize=nf4")])
def test_a_run_on_a_mesh_equals_one_on_a_converted_copy_and_every_export_agrees(
    ranks, idefics3, data, tmp_path, method
):
    base, run, copy = idefics3("smolvlm"), tmp_path / "run", tmp_path / "copy"
    flags = ["--tile-size=12", "--scale-factor=3", "--max-tiles=4"]
    main(["convert", str(base), str(copy), "--to=hf", *flags])
    keys = ("train.steps=2", f"validation.path={data}", "lora.train_tables=true" * bool(method))
    keys = (*filter(None, keys), *method)
    run_recipe(overrides(copy, data, tmp_path / "plain", *keys))
    ranks(4).run(run_recipe, overrides(base, data, run, *keys, *RESCALE, "mesh.tp=2"))
    for key in ("loss", "val_loss"):
        assert metrics(run, key) == pytest.approx(metrics(tmp_path / "plain", key), abs=1e-4)

    validated = pytest.approx(metrics(run, "val_loss")[-1], abs=1e-4)
    assert their_loss(*load_transformers(run / "final"), data) == validated
    if method:
        sources = [[run / "checkpoints/step-2"], [base, f"lora.adapter={run / 'adapter'}"]]
        for source in sources:
            scored = tiletune.evaluate(*source, *method[1:], data=data, max_new_tokens=1)
            assert scored.scores[0].loss == validated
    if len(method) == 1:
        model, processor = load_transformers(run / "base")
        adapted = PeftModel.from_pretrained(model, run / "adapter")
        assert their_loss(adapted, processor, data) == validated
    changed = overrides(base, data, run, *keys, *RESCALE, "model.scale_factor=1", "train.steps=3")
    assert "model.scale_factor was 3 and is now 1" in refusal(changed)


def test_a_scale_factor_that_cannot_apply_is_refused(idefics3, llava, data, tmp_path):
    base, run = idefics3("smolvlm"), tmp_path / "run"
    assert "Use 12 or 24" in refusal(overrides(base, data, run, "model.scale_factor=3"))
    assert "Use 1 to 16" in refusal(overrides(base, data, run, "model.scale_factor=1000"))
    assert "have no scale factor" in refusal(overrides(llava(), data, run, "model.scale_factor=2"))
    run_recipe(overrides(base, data, run, "lora.rank=2", "train.steps=1"))
    onto = (f"lora.adapter={run / 'adapter'}", "model.scale_factor=1")
    assert "is not the one that" in refusal(overrides(base, data, tmp_path / "next", *onto))
