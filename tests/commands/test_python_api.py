"""`import tiletune`, as a notebook would use it."""

import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import ANY

import datasets
import pytest
from PIL import Image

import tiletune
from tests.support.oracle import load_transformers
from tests.support.receipts import asking, read_lines, their_reply, write_receipts
from tests.support.runs import metrics, run_command
from tiletune.training import step_runner

QUESTION = "Shop's name, 'total' in ${euros}\\"


@pytest.fixture
def rows(tmp_path):
    data = write_receipts(tmp_path / "data", 3)
    return [
        row | {"image": Image.open(data.with_name(row.pop("file_name")))}
        for row in read_lines(data)
    ]


def test_the_import_is_quick_and_offers_few_names():
    script = "import sys, tiletune; print(*{'torch', 'hydra', 'PIL'} & sys.modules.keys())"
    assert run_command([sys.executable, "-c", script]).stdout == "\n"
    assert tiletune.__all__ == ["Error", "evaluate", "fit_image", "load", "predict", "train"]


def test_a_dataset_in_memory_is_trained_on_scored_and_answered(idefics3, rows, tmp_path):
    dataset = datasets.Dataset.from_list(rows).cast_column("image", datasets.Image()).select([2, 0])
    common = {"data.prompt": QUESTION, "data.workers": 0}
    keys = {"model": {"tile_size": 24}, "lora.rank": 2, "output_dir": tmp_path / "run"}
    keys["validation.by"] = "row"
    run = tiletune.train(
        idefics3("smolvlm"), common, keys, "train.steps=2", data=dataset, validation=dataset
    )
    assert (run.adapter, run.best, len(run.metrics)) == (tmp_path / "run/adapter", None, 2)

    images, reference = [row["image"] for row in rows], load_transformers(run.final)
    expected = [their_reply(reference, asking(QUESTION), [image], 4) for image in images]
    result = tiletune.evaluate(common, checkpoint=run.final, data=dataset, max_new_tokens=4)
    assert result.scores[0].loss == pytest.approx(run.metrics[-1]["val_loss"], abs=1e-4)
    assert [row["prediction"] for row in result.predictions] == [expected[2], expected[0]]
    assert tiletune.predict(run.final, data=images, max_new_tokens=4) == [
        {"question": QUESTION, "row": f"data.jsonl:{line}", "prediction": reply, "cut": True}
        | {"looped": False, "confidence": ANY}
        for line, reply in enumerate(expected, start=1)
    ]
    model = tiletune.load(str(run.final))
    for image in (images[1], tmp_path / "data/9.png"):
        with pytest.warns(UserWarning, match="had not ended after 4 tokens"):
            assert model.generate(QUESTION, image, max_new_tokens=4) == expected[1]


def test_an_interrupt_saves_and_is_raised_and_a_thread_can_resume(
    idefics3, rows, tmp_path, monkeypatch
):
    keys = {"checkpoint": idefics3("smolvlm"), "output_dir": tmp_path / "run", "train.steps": 3}
    keys |= {"data": {"path": rows, "prompt": "?", "workers": 0}}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(step_runner, "_peak_memory", lambda _: os.kill(os.getpid(), signal.SIGINT))
        tiletune.train(keys)
    [first] = metrics(tmp_path / "run")
    with ThreadPoolExecutor() as pool:
        resumed = pool.submit(tiletune.train, keys).result().metrics
    assert len(resumed) == 3 and resumed[0] == first


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({}, "data.path is required"),
        ({"data": [{"question": "?"}], "model": {"tilesize": 8}}, "Did you mean model.tile_size"),
        ({"data": [{"question": "?"}], "model.tile_size": 9}, "Tile size 9"),
        ({"data": [{"image": "gone.png"}]}, "data.jsonl:1: image gone.png is missing"),
        ({"data": [{"question": object()}]}, "Row 1 of data.path"),
        ({"data": datasets.DatasetDict(train=datasets.Dataset.from_list([]))}, "parts train"),
        ({"data": 3}, "Give a path"),
    ],
)
def test_bad_input_raises(idefics3, keys, named):
    with pytest.raises(tiletune.Error, match=named):
        tiletune.predict(idefics3("smolvlm"), keys)
