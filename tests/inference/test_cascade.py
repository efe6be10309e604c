"""`predict --fallback`, and what `compare` says of it, against each model run alone."""

from itertools import product
from statistics import median
from unittest.mock import patch

import pytest

import tiletune
from tests.support.receipts import read_lines, write_receipts, write_rows
from tests.support.runs import overrides, run_recipe
from tiletune.cli import main
from tiletune.inference.predict import job
from tiletune.tools.compare.cascade import at_threshold, matching_threshold
from tiletune.tools.compare.entries import read_entries


@pytest.fixture(scope="module")
def models(idefics3, llava, tmp_path_factory):
    """The data, a cheap model that has begun to learn it, and a dearer one that knows it."""
    folder = tmp_path_factory.mktemp("cascade")
    rows = read_lines(data := write_receipts(folder / "data", 6))
    write_rows(
        data,
        [
            row | {"question": f"{n}" * n + "?", "answer": "ABC"[n % 3]}
            for n, row in enumerate(rows)
        ],
    )
    keys = ("train.trainable=[encoder,fusion,decoder]", "optimizer.lr=1e-2", "checkpoint.every=0")
    small = ("model.tile_size=14", "model.max_tiles=1", "data.image_fit=crop", "train.steps=8")
    run_recipe(overrides(llava(), data, folder / "cheap", *keys, *small))
    run_recipe(overrides(idefics3("smolvlm"), data, folder / "dear", *keys, "train.steps=90"))
    return data, folder / "cheap", folder / "dear"


@pytest.fixture(scope="module")
def alone(models):
    data, *runs = models
    return [tiletune.predict(run, data=data) for run in runs]


def replies(rows):
    return [(row["row"], row["prediction"], pytest.approx(row["confidence"], 1e-3)) for row in rows]


def test_rows_below_the_confidence_get_the_fallbacks_reply(models, alone):
    (data, cheap, dear), threshold = models, median(row["confidence"] for row in alone[0])
    found = tiletune.predict(cheap, data=data, fallback=dear, min_confidence=threshold)
    sent = [row["confidence"] < threshold for row in alone[0]]
    assert sum(sent) == 3
    assert [row["fallback"] for row in found] == sent
    assert replies(found) == replies(alone[is_sent][at] for at, is_sent in enumerate(sent))
    assert "fallback" not in alone[0][0]


def test_a_cascade_resumes_on_another_mesh_and_only_as_it_began(ranks, models, alone, tmp_path):
    (data, cheap, dear), threshold = models, median(row["confidence"] for row in alone[0])
    keys = [f"checkpoint.path={cheap}", f"data.path={data}", f"output_dir={tmp_path}"]
    flags = [f"--fallback={dear}", f"--min-confidence={threshold}"]
    loads = [job.load_for_inference, KeyboardInterrupt]

    def failing_second(*args):
        if (load := loads.pop(0)) is KeyboardInterrupt:
            raise load
        return load(*args)

    with patch.object(job, "load_for_inference", failing_second), pytest.raises(KeyboardInterrupt):
        tiletune.predict(*keys, fallback=dear, min_confidence=threshold)
    for change in ({}, {"fallback": dear, "min_confidence": 1}):
        with pytest.raises(tiletune.Error, match="holds other predictions"):
            tiletune.predict(*keys, **change)
    ranks(2).run(main, ["predict", *keys, *flags])
    expected = tiletune.predict(cheap, data=data, fallback=dear, min_confidence=threshold)
    found = read_lines(tmp_path / "predictions.jsonl")
    assert replies(found) == replies(expected)
    assert [row["fallback"] for row in found] == [row["fallback"] for row in expected]


def test_compare_gives_the_score_of_the_cascade_that_predict_runs(models, alone, tmp_path, capsys):
    data, cheap, dear = models
    for run in (cheap, dear):
        tiletune.evaluate(run, data=data, output_dir=tmp_path / run.name)
    first, fallback = read_entries([tmp_path])
    assert first.figures["exact_match"] < fallback.figures["exact_match"]
    threshold = median(row["confidence"] for row in alone[0])
    pairs = list(zip(first.replies(), fallback.replies(), strict=True))
    point = at_threshold(first, fallback, pairs, threshold)
    ran = tiletune.predict(cheap, data=data, fallback=dear, min_confidence=threshold)
    [scores] = tiletune.evaluate(data=data, predictions=ran).scores
    assert (point.scores["exact_match"], point.scores["cer"]) == (scores.exact_match, scores.cer)
    costs = [entry.figures["gflop_per_image"] for entry in (first, fallback)]
    assert point.cost == pytest.approx(costs[0] + costs[1] / 2)
    capsys.readouterr()
    main(["compare", str(tmp_path)])
    assert "A cascade of cheap at 14 px, with dear at 16 px" in (said := capsys.readouterr().out)
    assert "Warning" not in said
    tiletune.evaluate(dear, "model.max_tiles=16", data=data, output_dir=tmp_path / dear.name)
    assert read_entries([tmp_path])[1].overridden == "model.max_tiles"


def test_the_marked_threshold_is_the_lowest_that_matches_the_fallback():
    confidences, candidates = (0.2, 0.6, 0.6, 0.9), (0, 0.6, 0.9)
    for rights in product((0, 1), repeat=8):
        pairs = [
            ({"prediction": "", "confidence": c, "exact_match": own}, {"exact_match": other})
            for c, own, other in zip(confidences, rights[:4], rights[4:], strict=True)
        ]
        totals = {
            t: sum(p[p[0]["confidence"] < t]["exact_match"] for p in pairs) for t in candidates
        }
        lowest = next((t for t in candidates if totals[t] >= sum(rights[4:])), None)
        assert matching_threshold(pairs) == lowest


@pytest.mark.parametrize(
    "flags, message",
    [
        ({"min_confidence": 0.9}, "go together"),
        ({"fallback": "."}, "go together"),
        ({"fallback": ".", "min_confidence": 90}, "from 0 to 1"),
        ({"fallback": "/no/such/model", "min_confidence": 0.9}, "does not exist"),
    ],
)
def test_wrong_flags_are_refused_before_any_row(models, tmp_path, flags, message):
    with pytest.raises(tiletune.Error, match=message):
        tiletune.predict(models[1], data=models[0], output_dir=tmp_path / "out", **flags)
    assert not (tmp_path / "out").exists()


def test_a_fallback_that_was_trained_with_another_system_prompt_is_refused(models, llava, tmp_path):
    data, cheap, _ = models
    run_recipe(overrides(llava(), data, tmp_path, "train.steps=1", "data.system=Be brief."))
    with pytest.raises(tiletune.Error, match=r"Set data\.system to what both should get"):
        tiletune.predict(cheap, data=data, fallback=tmp_path, min_confidence=0.5)


def test_a_row_that_is_too_long_for_the_fallback_keeps_its_first_reply(models, alone):
    data, cheap, dear = models
    found = tiletune.predict(
        cheap, "data.max_tokens=40", data=data, fallback=dear, min_confidence=1
    )
    assert replies(found) == replies(alone[0])
    assert not any(row["fallback"] for row in found)
