"""Validation, skipped steps, absent work, trackers and the run folder's files."""

import json
import math
import os
import shutil
import signal
from collections import Counter
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import save_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.nn.modules.module import register_module_forward_hook

from checkpoint.open import describe
from tests.support.oracle import load_transformers, read_rows, token_mean_loss
from tests.support.runs import (
    ROWS,
    chat,
    metrics,
    overrides,
    refusal,
    run_recipe,
    stored_tensors,
    write_dataset,
)
from tiletune.config.load import compose_config
from tiletune.data.batching.micro_batches import RankBatches

IN_ORDER = ("data.shuffle=false", "train.trainable=[encoder,fusion,decoder]")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("data"))


def loss_in_transformers(folder, data):
    with torch.no_grad():
        return token_mean_loss(*load_transformers(folder), read_rows(data)).item()


def test_early_stopping_keeps_the_best_model_and_its_loss_is_that_of_transformers(
    ranks, shallow, data, tmp_path
):
    repeated = write_dataset(tmp_path / "data", [chat("Say z.", "z" * 30)])
    validation = (f"validation.path={data}", "validation.every=1", "validation.keep_best=true")
    settings = (*IN_ORDER, "validation.patience=2", "train.steps=50", "optimizer.lr=0.1")
    pairs = overrides(shallow(), repeated, tmp_path, *validation, *settings)
    ranks(3).run(run_recipe, pairs)
    losses = metrics(tmp_path, "val_loss")
    assert len(losses) == losses.index(min(losses)) + 3 < 50
    assert loss_in_transformers(tmp_path / "best", data) == pytest.approx(min(losses), abs=1e-4)
    assert loss_in_transformers(tmp_path / "final", data) == pytest.approx(losses[-1], abs=1e-4)
    ranks(1).run(run_recipe, pairs)
    assert metrics(tmp_path, "val_loss") == losses


def test_a_held_out_fraction_is_not_trained_on(ranks, shallow, data, tmp_path):
    ranks(1).run(run_recipe, overrides(shallow(), data, tmp_path, "validation.fraction=0.3"))
    assert sum(metrics(tmp_path, "samples")) == len(ROWS) - 2
    assert len(metrics(tmp_path, "val_loss")) == 1


@pytest.fixture(scope="module")
def poisoned(shallow, tmp_path_factory):
    """A checkpoint in which the embedding of `~` is NaN."""
    folder = shutil.copytree(shallow(), tmp_path_factory.mktemp("poisoned") / "model")
    tensors = stored_tensors(folder)
    token = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]["~"]
    tensors["language_model.model.embed_tokens.weight"][token] = math.nan
    save_file({k: v.clone() for k, v in tensors.items()}, folder / "new", {"format": "pt"})
    (folder / "new").replace(folder / "model.safetensors")
    return folder


def test_a_non_finite_step_on_one_rank_changes_nothing_on_any(ranks, poisoned, tmp_path):
    good, bad = [ROWS[0], ROWS[1]], [ROWS[3], chat("~", "No.")]
    settings = (
        *IN_ORDER,
        "train.batch_size=2",
        "optimizer.schedule=constant",
        "optimizer.warmup=0",
    )
    for name, rows in (("clean", good + good), ("mixed", good + bad + good)):
        data = write_dataset(tmp_path / f"{name}-data", rows)
        ranks(2).run(run_recipe, overrides(poisoned, data, tmp_path / name, *settings))
    assert metrics(tmp_path / "mixed", "skipped") == [False, True, False]
    assert metrics(tmp_path / "mixed", "loss")[1] is None
    clean, mixed = (stored_tensors(tmp_path / name / "final") for name in ("clean", "mixed"))
    torch.testing.assert_close(mixed, clean, atol=0, rtol=0, equal_nan=True)


def test_repeated_non_finite_steps_stop_every_rank(ranks, poisoned, tmp_path):
    data = write_dataset(tmp_path / "data", [chat("~", "No.")])
    pairs = overrides(
        poisoned,
        data,
        tmp_path,
        "train.steps=9",
        "train.max_skipped_steps=2",
        "train.trainable=[decoder]",
    )
    assert all("2 steps in a row" in message for message in ranks(2).run(refusal, pairs))
    assert "2 steps in a row" in ranks(2).run(refusal, pairs)[0]  # as after an automatic restart
    assert len(metrics(tmp_path)) == 2


def test_a_step_whose_samples_are_all_too_long_is_counted_and_passed_over(ranks, shallow, tmp_path):
    data = write_dataset(tmp_path / "data", [ROWS[0], chat("?" * 200, "No."), ROWS[0]])
    settings = (*IN_ORDER, "train.batch_size=1", "data.max_tokens=100", "data.bad_rows=skip")
    ranks(2).run(run_recipe, overrides(shallow(), data, tmp_path, *settings))
    assert metrics(tmp_path, "dropped") == [0, 1, 0]
    assert [loss is None for loss in metrics(tmp_path, "loss")] == [False, True, False]


@pytest.mark.parametrize("workers", [0, 2])
def test_an_image_that_fails_to_decode_is_named_and_loses_no_step(
    ranks, shallow, tmp_path, workers
):
    data = write_dataset(tmp_path / "data")
    image = data.parent / "2x2.png"
    image.write_bytes(image.read_bytes()[:500])
    pairs = overrides(shallow(), data, tmp_path, *IN_ORDER, f"data.workers={workers}")
    for message in ranks(2).run(refusal, pairs):
        assert "train.jsonl:4" in message and "2x2.png" in message
    assert (tmp_path / "checkpoints" / "step-1").is_dir()
    ranks(2).run(run_recipe, [*pairs, "data.bad_rows=skip"])
    assert metrics(tmp_path, "bad_rows") == [0, 1, 0]
    assert metrics(tmp_path, "samples") == [3, 2, 1]


def fail_a_header_on_rank_one(pairs):
    stock = RankBatches._prepare

    def prepare(self, step, sizes, record):
        rows = list(stock(self, step, sizes, record).items())
        return dict(rows[step == 2 and self.rank == 1 :])

    with patch.object(RankBatches, "_prepare", prepare):
        return refusal(pairs)


def test_ranks_that_read_different_data_save_and_stop(ranks, shallow, data, tmp_path):
    pairs = overrides(shallow(), data, tmp_path, "data.bad_rows=skip")
    for message in ranks(2).run(fail_a_header_on_rank_one, pairs):
        assert "Ranks read different data" in message and "saved up to step 1" in message


def stop_in_validation(pairs):
    def interrupt(module, *_):
        if not module.training:
            os.kill(os.getpid(), signal.SIGTERM)

    with register_module_forward_hook(interrupt), pytest.raises(SystemExit, match="143"):
        run_recipe(pairs)


def test_a_stop_during_validation_saves_the_step_and_validates_on_resume(
    ranks, shallow, data, tmp_path
):
    settings = (f"validation.path={data}", "validation.every=2")
    stopped, straight = (overrides(shallow(), data, tmp_path / name, *settings) for name in "ab")
    ranks(1).run(stop_in_validation, stopped)
    assert (tmp_path / "a" / "checkpoints" / "step-2").is_dir()
    for pairs in (stopped, straight):
        ranks(1).run(run_recipe, pairs)
    for key in ("step", "loss", "val_loss"):
        assert metrics(tmp_path / "a", key) == metrics(tmp_path / "b", key)


def test_a_run_folder_means_its_newest_weights(ranks, shallow, data, tmp_path):
    pairs = overrides(shallow(), data, tmp_path, f"validation.path={data}")
    ranks(1).run(run_recipe, [*pairs, "train.steps=1"])
    assert describe(str(tmp_path)).folder == tmp_path / "final"
    ranks(1).run(stop_in_validation, [*pairs, "train.steps=2"])
    assert describe(str(tmp_path)).folder == tmp_path / "checkpoints" / "step-2"


def encoder_passes(pairs):
    """How often the encoder ran, by whether it recorded a graph."""
    passes = Counter()

    def count(module, _, output):
        if type(module).__name__.endswith("Encoder"):
            passes[output.requires_grad] += 1

    with register_module_forward_hook(count):
        run_recipe(pairs)
    return passes


def test_the_encoder_runs_only_when_some_rank_has_an_image_and_has_no_graph_when_frozen(
    ranks, shallow, tmp_path
):
    data = write_dataset(tmp_path / "data", [ROWS[1], ROWS[2], ROWS[0], ROWS[1]])
    settings = ("data.shuffle=false", "train.batch_size=2", "train.trainable=[fusion]")
    assert ranks(2).run(encoder_passes, overrides(shallow(), data, tmp_path, *settings)) == [
        {False: 1},
        {False: 1},
    ]


def run_offline(pairs):
    os.environ["WANDB_MODE"] = "offline"
    os.environ["WANDB_ERROR_REPORTING"] = "false"
    run_recipe(pairs, plot=True)
    import wandb

    wandb.teardown()


def test_the_run_folder_has_its_config_card_plot_and_tracker_logs(ranks, shallow, data, tmp_path):
    pairs = overrides(shallow(), data, tmp_path, "log.tensorboard=true", "log.wandb=true")
    ranks(1).run(run_offline, pairs)
    losses = metrics(tmp_path, "loss")
    assert compose_config([], str(tmp_path / "config.yaml")) == compose_config(pairs)
    assert f"{losses[-1]:.4f}" in (tmp_path / "README.md").read_text()
    assert (tmp_path / "loss.png").read_bytes().startswith(b"\x89PNG")
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("loss")
    assert [event.value for event in events] == pytest.approx(losses)
    [log] = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert all(repr(loss).encode() in log.read_bytes() for loss in losses)
