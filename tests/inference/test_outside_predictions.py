"""`eval --predictions`: replies that were made elsewhere."""

import json
import shutil

import pytest

import tiletune
from tests.support.receipts import read_lines, write_receipts, write_rows
from tests.support.runs import chat, overrides
from tiletune.cli import main

ROWS = [{"id": n, "question": f"Q{n}?", "answer": f"A{n}"} for n in (1, 2)]
FIRST, SECOND = ({"row": f"test.jsonl:{n}", "prediction": f"A{n}"} for n in (1, 2))


@pytest.fixture
def data(tmp_path):
    return write_rows(tmp_path / "test.jsonl", ROWS)


def test_saved_replies_score_as_they_did_with_the_model(idefics3, tmp_path):
    data = write_receipts(tmp_path / "data", 3, question="?")
    pairs = overrides(idefics3("smolvlm"), data, tmp_path / "predicted")
    predicted = tiletune.predict(*pairs, max_new_tokens=4)
    direct = tiletune.evaluate(*pairs, output_dir=tmp_path / "direct", max_new_tokens=4)
    shuffled = write_rows(tmp_path / "shuffled.jsonl", direct.predictions[::-1])
    for replies in (tmp_path / "predicted/predictions.jsonl", predicted, shuffled):
        result = tiletune.evaluate(data=data, predictions=replies, output_dir=tmp_path / "again")
        [scores] = result.scores
        assert (scores.cer, scores.cut_replies) == (direct.scores[0].cer, 3)
        assert scores.loss is scores.tile_size is None
        for key in ("row", "prediction", "answers"):
            assert [r[key] for r in result.predictions] == [r[key] for r in direct.predictions]

    moved = shutil.copytree(data.parent, tmp_path / "moved") / data.name
    assert tiletune.evaluate(data=moved, predictions=shuffled).scores[0].cer == scores.cer
    other = write_receipts(tmp_path / "other", 3, seed=1, question="?")  # with the same names
    with pytest.raises(tiletune.Error, match=r"its images are not those of metadata\.jsonl:1"):
        tiletune.evaluate(data=other, predictions=shuffled)


@pytest.mark.parametrize(
    ("replies", "message"),
    [
        ([], "has 0 lines, and the data has 2 answers"),
        (["A1", "A2", "A3"], "has 3 lines, and the data has 2 answers"),
        ([{"id": n, "prediction": "A"} for n in (2, 1)], ":1: its id is '2', but that of"),
        ([FIRST, SECOND | {"question": "Q1?"}], ":2: its question is 'Q1"),
        ([FIRST], "no reply for 1 of 2 answers, such as turn 1 of test.jsonl:2"),
        ([FIRST, SECOND, FIRST], ":1 already answers test.jsonl:1"),
        ([FIRST, SECOND | {"row": "train.jsonl:2"}], ":2: its row is 'train.jsonl:2'"),
        ([FIRST, {"prediction": "A2"}], ":2: its row is ''"),
        ([FIRST, SECOND | {"turn": 2}], ":2: turn 2 of test.jsonl:2 is not scored"),
        ([FIRST, SECOND | {"prediction": None}], ":2: it has no prediction"),
        ([FIRST, SECOND | {"confidence": -0.3}], ":2: confidence is '-0.3'"),
        ([FIRST, SECOND | {"confidence": "high"}], ":2: confidence is 'high'"),
        ([FIRST, SECOND | {"cut": "length"}], ":2: cut is 'length'"),
    ],
)
def test_replies_that_do_not_match_the_rows_are_refused(data, tmp_path, replies, message):
    with pytest.raises(tiletune.Error, match=message):
        tiletune.evaluate(data=data, predictions=replies, output_dir=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_the_replies_supply_the_question_that_the_rows_lack(tmp_path):
    data = write_receipts(tmp_path / "data", 2)
    replies = [{"question": "Total?", "prediction": row["answer"]} for row in read_lines(data)]
    result = tiletune.evaluate(data=data, predictions=replies)
    assert [(r["question"], r["exact_match"]) for r in result.predictions] == [("Total?", 1)] * 2


def test_a_csv_scores_against_corrected_answers(data, tmp_path):
    replies = tmp_path / "replies.csv"
    replies.write_text("id,answer,prediction,confidence\n1,typo,A1,0.5\n2,A2,,\n")
    found = tiletune.evaluate(data=data, predictions=replies).predictions
    assert [(r["exact_match"], r["confidence"]) for r in found] == [(1, 0.5), (0, None)]


def test_skipped_rows_are_matched_only_by_origin(tmp_path):
    data = write_rows(tmp_path / "test.jsonl", [ROWS[0] | {"answer": None}, ROWS[1]])
    keys = {"path": data, "bad_rows": "skip"}
    [scores] = tiletune.evaluate(data=keys, predictions=[FIRST, SECOND]).scores
    assert (scores.samples, scores.skipped, scores.exact_match) == (1, 1, 1)
    with pytest.raises(tiletune.Error, match="cannot be matched by order"):
        tiletune.evaluate(data=keys, predictions=["A1"])


def test_each_turn_is_matched_by_its_number(tmp_path):
    data = write_rows(tmp_path / "test.jsonl", [chat("One?", "A1", "Two?", "B")])
    replies = [FIRST | {"prediction": "wrong"}, FIRST | {"turn": 1}]
    found = tiletune.evaluate(data=data, predictions=replies, turns="all").predictions
    assert [(r["turn"], r["exact_match"]) for r in found] == [(1, 1), (2, 0)]


def test_the_command_counts_looped_replies_and_keeps_its_input(data, tmp_path, capsys):
    replies = write_rows(tmp_path / "a.jsonl", [FIRST | {"looped": True}, SECOND | {"cut": True}])
    command, out = ["eval", f"data.path={data}", f"output_dir={tmp_path / 'out'}"], tmp_path / "out"
    main([*command, f"--predictions={replies}"])
    said = capsys.readouterr().out
    assert "1 of the replies fell into a loop" in said and "1 of the replies were cut" in said
    [scores] = json.loads((out / "scores.json").read_text())
    assert (scores["cut_replies"], scores["looped_replies"]) == (2, 1)
    assert [line["looped"] for line in read_lines(out / "predictions.jsonl")] == [True, False]
    for flags, message in (
        ([f"--predictions={out / 'predictions.jsonl'}"], "which it reads"),
        ([f"--predictions={replies}", "--tile-sizes=8"], "Leave out --tile-sizes"),
        ([f"--predictions={out}"], "Cannot read"),
    ):
        with pytest.raises(SystemExit, match="1"):
            main([*command, *flags])
        assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    "spelled", [lambda p: {"images": [p]}, lambda p: {"images": p}, lambda p: {"image": p}]
)
def test_swapped_replies_are_refused_however_they_name_their_images(tmp_path, spelled):
    paths = ["a/8.png", "b/8.png"]
    for seed, folder in enumerate("ab"):
        write_receipts(tmp_path / folder, 1, seed=seed)
    rows = [{"images": [path], "question": "?", "answer": path[0]} for path in paths]
    data = write_rows(tmp_path / "test.jsonl", rows)
    replies = [spelled(path) | {"prediction": path[0]} for path in paths]
    in_order, swapped = (write_rows(tmp_path / f"{n}.jsonl", replies[::n]) for n in (1, -1))
    assert tiletune.evaluate(data=data, predictions=in_order).scores[0].exact_match == 1
    with pytest.raises(tiletune.Error, match=r"its images are not those of test\.jsonl:1"):
        tiletune.evaluate(data=data, predictions=swapped)
