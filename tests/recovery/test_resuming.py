"""The real recipe, started again on the folder of an earlier run."""

import io
import shutil
from contextlib import redirect_stdout
from unittest import mock

import pytest
import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from transformers import MllamaForConditionalGeneration

from checkpoint.resume.store import CheckpointStore
from tests.checkpoint.dcp_samples import assert_same, flip_bit, truncate
from tests.checkpoint.test_resumable import whole
from tests.support.runs import ROWS, metrics, refusal, run_recipe, stored_tensors, write_dataset
from tiletune.scripts.kill_and_resume import check_identical, saved_steps

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def read_with_stock_dcp(folder, scratch):
    dcp_to_torch_save(folder, scratch / "whole.pt")
    return torch.load(scratch / "whole.pt")


def resume_and_show_restored_tensors(command):
    restore, seen = CheckpointStore.restore, {}

    def watched(store, weights, state):
        restored = restore(store, weights, state)
        tensors = weights | {f"state.{name}": tensor for name, tensor in state.items()}
        seen.update({name: tensor.clone() for name, tensor in whole(tensors).items()})
        return restored

    with mock.patch.object(CheckpointStore, "restore", watched):
        run_recipe(command)
    return seen


@pytest.mark.parametrize(
    ("size", "mesh", "step"), [(3, "mesh.tp=1", 4), (4, "mesh.tp=2", 2), (2, "mesh.tp=2", 4)]
)
def test_another_mesh_restores_every_bit_and_follows_the_curve(
    reference, ranks, tmp_path, size, mesh, step
):
    output = reference.as_of(step, tmp_path / "out")
    saved = read_with_stock_dcp(output / "checkpoints" / f"step-{step}", tmp_path)
    for seen in ranks(size).run(resume_and_show_restored_tensors, reference.command(output, mesh)):
        assert_same(seen, saved)
    assert metrics(output, "loss") == pytest.approx(metrics(reference.output, "loss"), abs=1e-4)


def test_parameters_without_a_gradient_yet_resume_exactly(reference, ranks, tmp_path):
    output = reference.as_of(2, tmp_path / "out")
    saved = read_with_stock_dcp(output / "checkpoints" / "step-2", tmp_path)
    assert saved["state.encoder.conv.weight.step"] == 0
    assert saved["state.decoder.output.weight.step"] == 2
    ranks(2).run(run_recipe, reference.command(output))
    check_identical(output, reference.output)


def test_a_lora_run_with_dropout_resumes_exactly(reference, ranks, tmp_path):
    lora = ("lora.rank=2", "lora.dropout=0.2", "train.steps=3", "data.shuffle=true")
    first, second = tmp_path / "first", tmp_path / "second"
    ranks(2).run(run_recipe, reference.command(first, *lora))
    shutil.copytree(first, second, ignore=shutil.ignore_patterns("final", "adapter", "step-3"))
    ranks(2).run(run_recipe, reference.command(second, *lora))
    check_identical(second, first)
    assert_same(stored_tensors(second / "adapter"), stored_tensors(first / "adapter"))


def run_and_listen(command):
    with redirect_stdout(io.StringIO()) as said:
        run_recipe(command)
    return said.getvalue()


def test_damaged_checkpoints_are_named_and_the_run_falls_back(reference, ranks, tmp_path):
    output = reference.as_of(6, tmp_path / "out")
    flip_bit(output / "checkpoints" / "step-6" / "__1_0.distcp")
    truncate(output / "checkpoints" / "step-4" / "manifest.json")
    said, _ = ranks(2).run(run_and_listen, reference.command(output))
    assert "step-6/__1_0.distcp is corrupt" in said
    assert "step-4/manifest.json is truncated" in said
    assert "fell back to step-2" in said
    assert saved_steps(output) == [2, 4, 6]
    check_identical(output, reference.output)


def test_with_no_whole_checkpoint_the_run_does_not_start_over(reference, ranks, tmp_path):
    output = reference.as_of(2, tmp_path / "out")
    (output / "checkpoints" / "step-2" / "__0_1.distcp").unlink()
    for message in ranks(2).run(refusal, reference.command(output)):
        assert "step-2/__0_1.distcp is missing" in message
    assert (saved_steps(output), metrics(output)) == ([2], metrics(reference.output))


def test_a_changed_dataset_or_model_is_refused_by_name(reference, ranks, shallow, tmp_path):
    output = reference.as_of(4, tmp_path / "out")
    changes = {
        "data.path": write_dataset(tmp_path / "data", ROWS),
        "checkpoint.path": shallow(grid=False),
        "model.tile_size": 42,
    }
    for key, value in changes.items():
        for message in ranks(2).run(refusal, reference.command(output, f"{key}={value}")):
            assert "holds a different run" in message
            assert [other for other in changes if other in message] == [key]
    assert (saved_steps(output), metrics(output)) == ([2, 4], metrics(reference.output))


def test_a_resumable_checkpoint_trains_at_a_new_tile_size_as_its_export_does(
    reference, ranks, tmp_path
):
    for name, source in (("from-step", "checkpoints/step-6"), ("from-final", "final")):
        more = (f"checkpoint.path={reference.output / source}", "model.tile_size=42")
        short = ("train.steps=1", "data.shuffle=true")
        ranks(2).run(run_recipe, reference.command(tmp_path / name, *more, *short))
    check_identical(tmp_path / "from-step", tmp_path / "from-final")
    model = MllamaForConditionalGeneration.from_pretrained(tmp_path / "from-step" / "final")
    assert model.config.vision_config.image_size == 42
