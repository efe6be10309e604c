"""CER, WER and the user's own function."""

import json
import sys

import jiwer
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tiletune
from checkpoint.run_layout import VALIDATION
from tests.support.receipts import read_lines, write_receipts, write_rows
from tests.support.runs import metrics, overrides, refusal, run_recipe
from tiletune.cli import main
from tiletune.inference.custom_metric import CustomMetric
from tiletune.inference.evaluate import job
from tiletune.inference.metrics import mean_scores, score_no_reply, score_reply
from tiletune.training import run as training_run
from tiletune.training.validation import validator

TEXTS = st.text("aAb é東.\u0301", max_size=12)
OWN_SCORES = """
def raises(prediction, answers):
    return 1 / len(prediction)

def text(prediction, answers):
    return "1"

def nan(prediction, answers):
    return float("nan")

def length(prediction, answers):
    return len(prediction) + len(answers)

constant = 1
"""


@pytest.fixture
def own_scores(tmp_path, monkeypatch):
    """own_scores.py, in the working directory."""
    (tmp_path / "own_scores.py").write_text(OWN_SCORES)
    monkeypatch.chdir(tmp_path)
    yield
    sys.modules.pop("own_scores", None)


def fails_on_real_replies(prediction, answers):
    return {"": 0, answers[0]: 1}[prediction]


def reply_length(prediction, answers):
    return np.float32(len(prediction))


@given(st.lists(st.tuples(TEXTS, TEXTS), min_size=1, max_size=5))
def test_cer_and_wer_equal_jiwers(pairs):
    answers, replies = map(list, zip(*pairs, strict=True))
    means = mean_scores([score_reply(reply, [answer]) for answer, reply in pairs])
    assert means["cer"] == jiwer.cer(answers, replies)
    assert means["wer"] == jiwer.wer(answers, replies)


def test_error_rates_take_the_closest_answer_and_count_a_missing_reply():
    replies = [score_reply("one\ntwo", ["on", "one twin"]), score_no_reply(["abc"])]
    means = mean_scores(replies)
    assert (means["cer"], means["wer"]) == ((3 + 3) / (8 + 3), (1 + 1) / (2 + 1))


def test_every_score_reaches_the_files_the_groups_and_compare(own_scores, tmp_path, capsys):
    answers, replies, pages = ["The cat sat", "Go", "a b"], [" the cat sit", "Go", ""], "112"
    rows = [{"question": "?", "answer": a, "page": p} for a, p in zip(answers, pages, strict=True)]
    write_rows(tmp_path / "test.jsonl", rows)
    write_rows(tmp_path / "replies.jsonl", [{"prediction": reply} for reply in replies])
    flags = ["--predictions=replies.jsonl", "--metric=own_scores:length", "--group-by=page"]
    main(["eval", "data.path=test.jsonl", "output_dir=out", *flags])
    [scores] = json.loads((tmp_path / "out/scores.json").read_text())
    cer, wer = jiwer.cer(answers, replies), jiwer.wer(answers, replies)
    assert (scores["cer"], scores["wer"], scores["own_scores:length"]) == (cer, wer, 17 / 3)
    page = scores["groups"]["1"]
    assert (page["cer"], page["own_scores:length"]) == (jiwer.cer(answers[:2], replies[:2]), 8)
    lines = read_lines(tmp_path / "out/predictions.jsonl")
    assert [line["own_scores:length"] for line in lines] == [13, 3, 1]
    printed = capsys.readouterr().out
    main(["compare", "out"])
    for said in (printed, capsys.readouterr().out, (tmp_path / "out/report.html").read_text()):
        assert all(text in said for text in (f"{cer:.2%}", f"{wer:.2%}", "5.6667"))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("own_scores.py", "MODULE:FUNCTION"),
        ("no_such_module:f", "No module named 'no_such_module'"),
        ("own_scores:absent", "has no attribute 'absent'"),
        ("own_scores:constant", "is not a function"),
        ("own_scores:raises", r"raises\('', .* raised ZeroDivisionError.*own_scores.py, line 3"),
        ("own_scores:text", "returned '1'"),
        ("own_scores:nan", "returned nan"),
    ],
)
def test_a_faulty_function_is_refused_before_the_weights_are_opened(
    own_scores, idefics3, tmp_path, monkeypatch, name, message
):
    for module in (job, training_run):
        monkeypatch.setattr(module, "open_weights", None)
    data = write_receipts(tmp_path / "data", 2, question="?")
    pairs = overrides(idefics3("smolvlm"), data, tmp_path / "out")
    with pytest.raises(tiletune.Error, match=message):
        tiletune.evaluate(*pairs, metric=name)
    with pytest.raises(tiletune.Error, match=message):
        tiletune.train(*pairs, f"validation.path={data}", f"validation.metric={name}")


def test_a_function_that_fails_late_stops_every_rank_and_eval_keeps_the_replies(
    ranks, idefics3, tmp_path
):
    data = write_receipts(tmp_path / "data", 2, question="?", answer="x")
    pairs = overrides(idefics3("smolvlm"), data, tmp_path / "out")
    with pytest.raises(tiletune.Error, match=r"KeyError.*The replies are in"):
        tiletune.evaluate(*pairs, metric=fails_on_real_replies, max_new_tokens=4)
    saved = tmp_path / "out/predictions.jsonl"
    again = tiletune.evaluate(data=data, predictions=saved, metric=reply_length)
    lengths = [len(line["prediction"]) for line in read_lines(saved)]
    assert again.scores[0].custom == {f"{__name__}:reply_length": sum(lengths) / 2}
    keys = (f"validation.path={data}", f"validation.metric={__name__}:fails_on_real_replies")
    first, second = ranks(2).run(refusal, [*pairs, *keys, f"output_dir={tmp_path / 'run'}"])
    assert first == second and "raised KeyError" in first


def test_a_run_logs_its_function_and_no_other_command_imports_it(
    own_scores, idefics3, tmp_path, capsys
):
    data, run = write_receipts(tmp_path / "data", 2, question="?", answer="x y"), tmp_path / "run"
    keys = (f"path={data}", "metric=own_scores:length", "keep_best=true")
    run_recipe(overrides(idefics3("smolvlm"), data, run, *(f"validation.{key}" for key in keys)))
    del sys.modules["own_scores"]
    main(["eval", f"--config={run}/config.yaml", "output_dir=scored"])
    main(["predict", f"--config={run}/config.yaml", "output_dir=replies", "--max-new-tokens=1"])
    capsys.readouterr()
    main(["compare", "run"])
    assert "own_scores" not in sys.modules

    replies = [line["prediction"] for line in read_lines(tmp_path / "scored/predictions.jsonl")]
    [step], length = metrics(run), sum(map(len, replies)) / 2 + 1
    assert (step["val_cer"], step["val_own_scores:length"]) == (
        jiwer.cer(["x y"] * 2, replies),
        length,
    )
    assert f"{length:.4f}" in capsys.readouterr().out
    for card in (run / "README.md", run / "best/README.md"):
        assert f"validation CER | {step['val_cer']:.4f}" in card.read_text()
        assert f"validation own_scores:length | {length:.4f}" in card.read_text()


@pytest.mark.parametrize(("metric", "best"), [("cer", 2), ("wer", 2), (reply_length, 3)])
def test_the_best_model_has_the_lowest_error_rate_or_the_highest_own_score(
    idefics3, tmp_path, monkeypatch, metric, best
):
    name = metric if isinstance(metric, str) else f"{__name__}:reply_length"
    scripted = iter([0.5, 0.2, 0.9, 0.4])
    monkeypatch.setattr(validator, "reply_scores", lambda *_: {name: next(scripted)})
    data = write_receipts(tmp_path / "data", 2, question="?")
    keys = {"path": data, "metric": metric, "every": 1, "keep_best": True}
    pairs = overrides(idefics3("smolvlm"), data, tmp_path / "run", "train.steps=4")
    run = tiletune.train(*pairs, validation=keys)
    assert json.loads((run.best / VALIDATION).read_text())["step"] == best


def test_a_run_refuses_a_function_that_its_name_does_not_lead_to():
    with pytest.raises(tiletune.Error, match="cannot be imported by name"):
        tiletune.train(validation={"metric": lambda prediction, answers: 1})


def test_a_metric_can_import_its_neighbour_when_it_is_called(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "late_helper.py").write_text("SCORE = 0.25")
    (tmp_path / "late.py").write_text(
        "def f(*_):\n    import late_helper\n    return late_helper.SCORE"
    )
    [reply] = CustomMetric.load("--metric", "late:f").scored([{"prediction": "", "answers": ["a"]}])
    assert reply["late:f"] == 0.25
