"""Folders that release 002c9a1 wrote with its own defaults, and what it made of them undisturbed.

Each run was stopped after 2 of 4 steps, and `predict` after 5 of 12 rows.
"""

import json
import tarfile
from pathlib import Path

import pytest

import tiletune
from checkpoint.open import find_folder
from tests.support.runs import metrics
from tests.support.versions import has_lanczos
from tiletune.cli import main

ARCHIVE = Path(__file__).with_name("runs_of_002c9a1.tar.xz")


@pytest.fixture
def stored(tmp_path, monkeypatch):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return json.loads(Path("expected.json").read_text())


# shrunk: Idefics3 resized by the default rule, rows held out one by one, and answers cut midway.
# cropped: LLaVA, validated on its training data. pairs: DPO with dropout and dpo.sft_weight.
@pytest.mark.parametrize("name", [pytest.param("shrunk", marks=has_lanczos), "cropped", "pairs"])
def test_the_same_command_resumes_a_run_on_the_settings_that_it_had(name, stored):
    seconds = metrics(name, "seconds")
    tiletune.train(*stored[name]["overrides"])
    assert metrics(name, "seconds")[:2] == seconds
    for step, expected in zip(metrics(name), stored[name]["metrics"], strict=True):
        # Padding gives dropout other masks.
        tolerance = 2e-4 if name == "pairs" else 1e-5
        assert {key: step[key] for key in expected} == pytest.approx(expected, abs=tolerance)
    assert json.loads(Path(name, "run.json").read_text())["changes"] == []


def test_its_adapters_open(stored):
    for adapter in ("cropped/best", "cropped/checkpoints/step-2"):
        keys = "data.path=data/train.jsonl", "data.prompt=Which shop?", "lora.adapter=" + adapter
        [scores] = tiletune.evaluate("llava", *keys, max_new_tokens=1).scores
        assert scores.loss == pytest.approx(stored["cropped"]["metrics"][1]["val_loss"], abs=1e-5)


def test_its_predictions_resume(stored):
    before = Path("predict/predictions.jsonl").read_bytes()
    rows = tiletune.predict(*stored["predict"]["overrides"], max_new_tokens=4)
    assert [row["prediction"] for row in rows] == stored["predict"]["predictions"]
    assert Path("predict/predictions.jsonl").read_bytes().startswith(before)


def test_its_evaluation_is_compared_and_replaced(stored, capsys):
    main(["compare", "eval", "shrunk", "cropped", "--plot", "plot.png"])
    assert f"{stored['eval']['loss']:.4f}" in capsys.readouterr().out
    [scores] = tiletune.evaluate(*stored["eval"]["overrides"], max_new_tokens=4).scores
    assert scores.loss == pytest.approx(stored["eval"]["loss"], abs=1e-5)


def test_its_predictions_take_no_prompt_from_the_model_and_no_higher_limit(stored):
    keys = stored["predict"]["overrides"]
    [model] = [key.partition("=")[2] for key in keys if key.startswith("checkpoint.path=")]
    (find_folder(model, weights=False) / "tiletune_defaults.json").write_text('{"system": "Hm"}')
    rows = tiletune.predict(*keys, max_new_tokens=4)
    assert [row["prediction"] for row in rows] == stored["predict"]["predictions"]
    with pytest.raises(tiletune.Error, match="--max-new-tokens was 4"):
        tiletune.predict(*keys, max_new_tokens=8)
