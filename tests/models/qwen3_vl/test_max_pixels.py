"""Sweeps, evaluations and comparisons take model.max_pixels where others take a tile size."""

import json

import pytest

import tiletune
from checkpoint.convert import convert
from checkpoint.open import open_source
from tests.support.comparing import their_loss
from tests.support.oracle import load_transformers
from tests.support.receipts import read_lines
from tests.support.runs import overrides, write_dataset
from tiletune.cli import main
from tiletune.tools.compare.entries import read_entries

LIMITS = (400, 2000)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("data"))


def test_eval_scores_each_limit_as_transformers_does_and_compare_tells_them_apart(
    qwen3_vl, data, tmp_path, capsys
):
    output, flags = tmp_path / "eval", ("--max-new-tokens=2", "--nproc-per-node=1")
    main(["eval", *overrides(qwen3_vl(), data, output), "--max-pixels=400,2000", *flags])
    assert "max pixels" in capsys.readouterr().out
    scores = json.loads((output / "scores.json").read_text())
    for limit, found in zip(LIMITS, scores, strict=True):
        convert(open_source(str(qwen3_vl())), tmp_path / str(limit), "hf", max_pixels=limit)
        expected = their_loss(*load_transformers(tmp_path / str(limit)), data)
        assert (found["tile_size"], found["max_pixels"]) == (None, limit)
        assert found["loss"] == pytest.approx(expected, abs=1e-4)
    assert scores[0]["gflop_per_image"] < scores[1]["gflop_per_image"]
    assert [line["max_pixels"] for line in read_lines(output / "predictions.jsonl")] == [
        400
    ] * 7 + [2000] * 7
    assert '"seen": "it at 16\\u00d716 px"' in (output / "report.html").read_text()
    main(["compare", str(output), f"--plot={tmp_path / 'plot.png'}"])
    assert "model.max_pixels" in capsys.readouterr().out
    entries = [(entry.title, len(entry.replies())) for entry in read_entries([output])]
    assert entries == [("eval at 400 pixels", 7), ("eval at 2,000 pixels", 7)]


def test_a_sweep_trains_each_limit(qwen3_vl, data, tmp_path, capsys):
    keys = overrides(
        qwen3_vl(), data, tmp_path / "sweep", "train.steps=1", f"validation.path={data}"
    )
    main(["train", "--multirun", *keys, "model.max_pixels=400,2000", "--nproc-per-node=1"])
    capsys.readouterr()
    main(["compare", str(tmp_path / "sweep"), f"--plot={tmp_path / 'plot.png'}"])
    assert "model.max_pixels" in capsys.readouterr().out.split()[:1]
    for limit in LIMITS:
        final = tmp_path / "sweep" / f"model.max_pixels={limit}" / "final"
        assert load_transformers(final)[1].image_processor.size["longest_edge"] == limit
        assert f"fine-tuned at {limit:,} pixels" in (final / "README.md").read_text()


def test_the_python_api_takes_limits_and_no_tile_sizes(qwen3_vl, data):
    keys = (f"checkpoint.path={qwen3_vl()}", f"data.path={data}")
    scores = tiletune.evaluate(*keys, max_pixels=LIMITS, max_new_tokens=1).scores
    assert tuple(entry.max_pixels for entry in scores) == LIMITS
    with pytest.raises(tiletune.Error, match="have no tiles"):
        tiletune.evaluate(*keys, tile_sizes=[32])
