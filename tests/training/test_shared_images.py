"""Rows that show the same image encode it once, and compute what each would alone."""

import base64
import json
import shutil
from functools import cache

import pytest
import torch

from tests.support.comparing import their_token_mean
from tests.support.oracle import load_transformers, read_rows, token_mean_loss
from tests.support.runs import IMAGE, chat, metrics, overrides, refusal, run_recipe, text
from tests.support.runs import write_dataset as write_rows
from tests.support.stepping import first_step
from tests.training.test_gradients import summed_over_copies
from tiletune.models.mllama.keys import TILE_TABLES
from tiletune.models.registry import family_of

ROWS = [
    chat([IMAGE, text("What is it?")], "A dog.", images=["1x2.png"]),
    chat([IMAGE, text("Food?")], "Pasta.", images=["2x2.png"]),
    chat([IMAGE, text("What is it?")], "A dog on a board.", images=["1x2.png"]),
    chat("What is two and two?", "Four."),
    chat([text("Look: "), IMAGE], "Wide.", "And?", "Red.", images=["1x2.png"]),
    chat([IMAGE, IMAGE, text("Same?")], "No.", images=["2x2.png", "1x2.png"]),
    chat([IMAGE, text(" or "), IMAGE], "Either.", images=["2x2.png", "2x2.png"]),
    chat([IMAGE, text("What is on it?")], "A dog.", images=["1x2.png"]),
]
EVERYTHING = ["train.trainable=[encoder,fusion,decoder]", f"train.batch_size={len(ROWS)}"]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_rows(tmp_path_factory.mktemp("data"), ROWS)


@pytest.fixture(params=["mllama", "idefics3", "gemma3", "qwen3_vl"])
def model(request, model_of):
    return model_of(request.param)


@cache
def each_row_alone(checkpoint, data):
    theirs, processor = load_transformers(checkpoint)
    if theirs.config.model_type == "mllama":
        loss = token_mean_loss(theirs, processor, read_rows(data))
    else:
        loss = their_token_mean(theirs, processor, data)
    loss.backward()
    return loss.item(), {name: weight.grad for name, weight in theirs.named_parameters()}


def assert_same_gradients(gradients, expected, spec):
    assert gradients
    for name, gradient in gradients.items():
        wanted = expected[family_of(spec).module_key(name)]
        if name in TILE_TABLES and spec.vision.table_layout == "grid":
            wanted = summed_over_copies(wanted, gradient.shape)
        torch.testing.assert_close(
            gradient, wanted.view_as(gradient), atol=1e-5, rtol=1e-4, msg=name
        )


@pytest.mark.parametrize(
    ("size", "settings"),
    [
        (1, ["train.micro_batch_size=8"]),
        (2, ["train.micro_batch_size=3"]),
        (2, ["train.micro_batch_size=auto", "mesh.tp=2"]),
    ],
)
def test_loss_and_gradients_equal_transformers_on_each_row_alone(
    ranks, model, data, tmp_path, size, settings
):
    pairs = overrides(model, data, tmp_path, *EVERYTHING, *settings)
    loss, gradients, spec = ranks(size).run(first_step, pairs)[0]
    expected_loss, expected = each_row_alone(model, data)
    assert loss == pytest.approx(expected_loss, abs=1e-5)
    assert len(gradients) == len(expected)
    assert_same_gradients(gradients, expected, spec)


def test_a_path_a_copy_and_embedded_bytes_are_one_image(ranks, tiny, tmp_path):
    data = write_rows(tmp_path, ROWS[:1])
    shutil.copy(tmp_path / "1x2.png", tmp_path / "copy.png")
    embedded = base64.b64encode((tmp_path / "1x2.png").read_bytes()).decode()
    images = ["1x2.png", "copy.png", f"data:image/png;base64,{embedded}"]
    data.write_text("".join(json.dumps(ROWS[0] | {"images": [i]}) + "\n" for i in images))
    ranks(1).run(run_recipe, overrides(tiny(), data, tmp_path / "out", "train.micro_batch_size=3"))
    assert [(row["tiles"], row["encoded_tiles"]) for row in metrics(tmp_path / "out")] == [(6, 2)]


def test_grouped_rows_share_a_step_on_any_mesh_and_across_a_resume(ranks, shallow, tmp_path):
    rows = [
        chat([IMAGE, text(f"Question {n}?")], "Yes.", images=[f"1x1-{image}.png"])
        for n in range(2)
        for image in range(6)
    ]
    data = write_rows(tmp_path, rows, distinct=True)

    def keys(name, *more):
        fixed = ("data.group_by_image=true", "train.batch_size=4", "optimizer.schedule=constant")
        return overrides(shallow(), data, tmp_path / name, *fixed, "optimizer.warmup=0", *more)

    ranks(1).run(run_recipe, keys("whole", "train.steps=5"))
    ranks(2).run(run_recipe, keys("parts", "train.steps=2"))
    ranks(2).run(run_recipe, keys("parts", "train.steps=5"))
    for name in ("whole", "parts"):
        assert metrics(tmp_path / name, "encoded_tiles") == [2] * 5
    expected = pytest.approx(metrics(tmp_path / "whole", "loss"), abs=1e-4)
    assert metrics(tmp_path / "parts", "loss") == expected
    [message] = ranks(1).run(refusal, keys("whole", "train.steps=6", "data.group_by_image=false"))
    assert "data.group_by_image was true and is now false" in message
