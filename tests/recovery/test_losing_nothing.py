"""An error saves first, the end is checked at the start, and others' files stay."""

import json
import os
import shutil
import signal
from collections import namedtuple
from unittest.mock import patch

import pytest
import torch.distributed as dist

from checkpoint.storage.regions import Region
from tests.support.runs import metrics, overrides, refusal, run_recipe, write_dataset
from tiletune.config.load import compose_config
from tiletune.errors import UserError
from tiletune.inference.evaluate import job
from tiletune.scripts.kill_and_resume import check_identical, saved_steps
from tiletune.training import train_step

Disk = namedtuple("Disk", "total used free")


def with_a_full_disk(pairs):
    with patch.object(Region, "write", side_effect=OSError(28, "No space left on device")):
        return refusal(pairs)


def stopped_in_the_export(pairs):
    write = Region.write

    def stop_and_write(region, values):
        if dist.get_rank() == 1:
            os.kill(os.getpid(), signal.SIGTERM)
        write(region, values)

    with patch.object(Region, "write", stop_and_write), pytest.raises(SystemExit, match="143"):
        run_recipe(pairs)


@pytest.mark.parametrize("trouble", [with_a_full_disk, stopped_in_the_export])
def test_a_run_without_checkpoints_saves_if_its_export_is_cut_short(
    reference, ranks, tmp_path, trouble
):
    pairs = reference.command(tmp_path, "checkpoint.every=0")
    ranks(2).run(trouble, pairs)
    assert saved_steps(tmp_path) == [6] and not (tmp_path / "final").exists()
    ranks(2).run(run_recipe, pairs)
    check_identical(tmp_path, reference.output)


def test_a_failed_export_of_the_best_model_saves_and_is_done_again(reference, ranks, tmp_path):
    best = (f"validation.path={reference.data}", "validation.every=3", "validation.keep_best=true")
    pairs = reference.command(tmp_path, "train.steps=3", *best)
    for message in ranks(2).run(with_a_full_disk, pairs):
        assert "No space left" in message and "saved up to step 3" in message
    ranks(2).run(run_recipe, pairs)
    assert (tmp_path / "best").is_dir() and metrics(tmp_path, "step") == [1, 2, 3]


def move_the_data_after_a_step(pairs, data):
    update = train_step.update_weights

    def update_and_move(*arguments):
        update(*arguments)
        if data.exists():
            data.rename(data.with_suffix(".moved"))

    with patch.object(train_step, "update_weights", update_and_move):
        return refusal(pairs)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_data_file_that_moves_in_mid_run_costs_no_step(ranks, shallow, tmp_path, workers):
    data = write_dataset(tmp_path / "data")
    pairs = overrides(shallow(), data, tmp_path, "train.steps=50", f"data.workers={workers}")
    [message] = ranks(1).run(move_the_data_after_a_step, pairs, data)
    assert "train.jsonl" in message and "Traceback" not in message
    assert saved_steps(tmp_path) == metrics(tmp_path, "step")[-1:]


def with_free_bytes(pairs, free):
    with patch.object(shutil, "disk_usage", return_value=Disk(10**12, 0, free)):
        return refusal(pairs)


def test_room_for_the_export_and_the_checkpoints_is_checked_before_step_one(
    reference, ranks, tmp_path
):
    def size(part):
        return sum(path.stat().st_size for path in (reference.output / part).rglob("*.*"))

    for every, free in ((0, size("final") // 2), (2, size("final") * 3)):
        pairs = reference.command(tmp_path, f"checkpoint.every={every}")
        assert "The run needs" in ranks(1).run(with_free_bytes, pairs, free)[0]
    assert not (tmp_path / "metrics.jsonl").exists()


def test_what_others_put_in_an_export_or_a_checkpoint_outlives_it(reference, ranks, tmp_path):
    output = shutil.copytree(reference.output, tmp_path / "out")
    for name in ("final/eval/scores.json", "final/model.gguf", "checkpoints/step-2/notes.txt"):
        (output / name).parent.mkdir(exist_ok=True)
        (output / name).write_text("mine")
    ranks(2).run(run_recipe, reference.command(output, "train.steps=7"))
    assert saved_steps(output) == [4, 6, 7]
    for name in ("final/eval/scores.json", "final/model.gguf"):
        assert (output / name).read_text() == "mine"
    assert (output / "checkpoints/kept-from-step-2/notes.txt").read_text() == "mine"


def test_eval_keeps_the_sizes_it_finished_and_replaces_only_its_own_files(reference, tmp_path):
    config = compose_config(overrides(reference.model, reference.data, tmp_path))
    load = job.load_for_inference

    def exhausted_by_large_tiles(config, source, spec, world):
        if spec.vision.tile_size == 56:
            raise MemoryError
        return load(config, source, spec, world)

    with patch.object(job, "load_for_inference", exhausted_by_large_tiles):
        for _ in range(2):
            with pytest.raises(UserError, match="Out of memory"):
                job.evaluate(config, [42, 56], 1)
    assert [row["tile_size"] for row in json.loads((tmp_path / "scores.json").read_text())] == [42]

    (tmp_path / "predictions.jsonl").write_text('{"mine": true}')
    with pytest.raises(UserError, match="would replace"):
        job.evaluate(config, None, 1)
