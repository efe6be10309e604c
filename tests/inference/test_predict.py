"""`tiletune predict`, against transformers' greedy replies."""

import base64
import math
import shutil
from functools import partial
from itertools import chain, cycle
from pathlib import Path

import pytest
import torch
from PIL import Image

import tiletune
from tests.support.oracle import load_transformers
from tests.support.receipts import (
    QUESTION,
    asking,
    read_lines,
    their_reply,
    write_receipts,
    write_rows,
)
from tests.support.runs import IMAGE, chat, overrides, text
from tiletune.cli import main
from tiletune.config.load import compose_config
from tiletune.config.schema import DataConfig
from tiletune.data.dataset import open_dataset
from tiletune.data.formats.reader import RowReader
from tiletune.data.formats.unanswered import UnansweredReader
from tiletune.errors import UserError
from tiletune.inference.decoding import DecodeBatch
from tiletune.inference.predict import job as prediction
from tiletune.inference.sampling import Sampling

NEW_TOKENS = 6


def predict(model, data, output, *keys):
    pairs = overrides(model, data, output, f"data.prompt={QUESTION}", *keys)
    prediction.predict(compose_config(pairs), NEW_TOKENS)
    lines = read_lines(output / "predictions.jsonl")
    assert all(0 < line.pop("confidence") < 1 for line in lines)  # its last digit varies by batch
    return lines


@pytest.fixture(scope="module")
def model(idefics3):
    return idefics3("smolvlm")


@pytest.fixture(scope="module")
def reply(model):
    return partial(their_reply, load_transformers(model), new_tokens=NEW_TOKENS)


@pytest.fixture
def scans(tmp_path):
    write_receipts(tmp_path / "scans", 5).unlink()
    return tmp_path / "scans"


def questions(path, reader=UnansweredReader):
    """What the model is shown of each row."""
    return [
        [
            (turn.role, [part if isinstance(part, str) else pixels(part) for part in turn.parts])
            for turn in row.prompt().turns
        ]
        for row in open_dataset(DataConfig(path=str(path), prompt=QUESTION), reader=reader)
    ]


def pixels(image):
    return image.source if isinstance(image.source, bytes) else Path(image.source).read_bytes()


@pytest.mark.parametrize(("size", "tp"), [(1, 1), (2, 1), (2, 2)])
def test_a_folder_gets_transformers_replies_in_order(
    ranks, model, reply, scans, tmp_path, size, tp
):
    job = model, scans, tmp_path / "out", f"mesh.tp={tp}"
    lines = predict(*job) if size == 1 else ranks(size).run(predict, *job)[0]
    names = [f"{number}.png" for number in range(8, 13)]
    replies = [reply(asking(QUESTION), [Image.open(scans / name)]) for name in names]
    assert len(set(replies)) > 1
    assert lines == [
        {"file_name": n, "question": QUESTION, "images": [str(scans / n)]}
        | {"row": f"scans:{place}", "prediction": expected, "cut": True, "looped": False}
        for place, (n, expected) in enumerate(zip(names, replies, strict=True), start=1)
    ]


def test_rows_of_any_shape_keep_their_columns_and_can_be_trained_on(model, reply, scans, tmp_path):
    embedded = "data:image/png;base64," + base64.b64encode((scans / "9.png").read_bytes()).decode()
    follow_up = chat([text("See "), IMAGE], "Yes.", "And?", images=["8.png"])
    rows = [
        {"id": 7, "image": "8.png", "query": "Who?", "system": "Be brief.", "n": 3},
        {"image": embedded, "tags": ["a", {"b": 1.5}], "prediction": "old"},
        follow_up,
        {"instruction": "Add", "input": "1, 2"},
        {"image_1": "8.png", "image_2": "9.png", "question": "Which?"},
    ]
    data = write_rows(scans / "rows.jsonl", rows)
    lines = predict(model, data, tmp_path / "out")
    assert rows[0].items() <= lines[0].items()
    assert (lines[1]["tags"], lines[1]["row.prediction"]) == (rows[1]["tags"], "old")
    assert lines[2]["prediction"] == reply(follow_up["messages"], [Image.open(scans / "8.png")])
    written = write_rows(tmp_path / "checked.jsonl", [line | {"cut": False} for line in lines])
    assert questions(written, RowReader) == questions(data)
    learned = [row.answers[0] for row in open_dataset(DataConfig(path=str(written)))]
    assert learned == [line["prediction"] for line in lines]


def test_a_row_that_has_an_answer_is_asked_without_it(model, reply, scans, tmp_path):
    rows = [chat("Q?", "Mine."), {"question": "Q?", "answer": "Mine."}]
    lines = predict(model, write_rows(scans / "rows.jsonl", rows), tmp_path / "out")
    expected = {"question": "Q?", "answer": "Mine.", "images": [], "cut": True, "looped": False}
    expected["prediction"] = reply(asking("Q?", 0), [])
    assert lines == [expected | {"row": f"rows.jsonl:{line}"} for line in (1, 2)]


def test_options_are_shown_as_in_training(tmp_path):
    row = {"question": "Which?", "options": ["x", "y"]}
    data = write_rows(tmp_path / "rows.jsonl", [row, row | {"answer": "B"}, row | {"answer": "y"}])
    assert [text for [(_, [text])] in questions(data)] == [*["Which?\nA. x\nB. y"] * 2, "Which?"]


@pytest.mark.parametrize("cut", [10, -400, -1])
def test_it_resumes_from_any_byte_and_answers_only_what_is_left(
    model, scans, tmp_path, monkeypatch, cut
):
    path = tmp_path / "out" / "predictions.jsonl"
    expected = predict(model, scans, path.parent)
    path.write_bytes(kept := path.read_bytes()[:cut])
    asked, answer = [], DecodeBatch.prefill

    def counted(slots, prompts, *more):
        asked.extend(prompts)
        return answer(slots, prompts, *more)

    monkeypatch.setattr(DecodeBatch, "prefill", counted)
    assert predict(model, scans, path.parent, "train.micro_batch_size=3") == expected
    assert len(asked) == len(expected) - kept.count(b"\n")


def test_a_corrupt_image_stops_it_with_the_rest_kept_until_it_is_skipped(model, scans, tmp_path):
    content = (scans / "10.png").read_bytes()
    (scans / "10.png").write_bytes(content[: len(content) // 2])
    with pytest.raises(UserError, match=r"10\.png is corrupt.*data.bad_rows=skip"):
        predict(model, scans, tmp_path / "out")
    assert len(read_lines(tmp_path / "out" / "predictions.jsonl")) == 2
    predict(model, scans, tmp_path / "out", "data.bad_rows=skip")
    shutil.copy(scans / "8.png", scans / "13.png")
    lines = predict(model, scans, tmp_path / "out", "data.bad_rows=skip")
    assert [line["file_name"] for line in lines] == [f"{n}.png" for n in (8, 9, 11, 12, 13)]


def test_it_mixes_in_no_other_job_and_replaces_no_file(model, scans, tmp_path, capsys):
    output = tmp_path / "out"
    predict(model, scans, output)
    before = read_lines(output / "predictions.jsonl")
    for key, named in (
        ("model.tile_size=24", "was 16 and is now 24"),
        ("data.prompt=?", "scans:1"),
    ):
        with pytest.raises(UserError, match=named):
            predict(model, scans, output, key)
    path = output / "predictions.jsonl"
    lines = path.read_bytes().splitlines(keepends=True)
    for edited, number in (([lines[0], *lines[2:]], 2), ([*lines, b"{}\n"], 6)):
        path.write_bytes(b"".join(edited))
        with pytest.raises(UserError, match=f"has been edited.* at line {number} "):
            predict(model, scans, output)
    path.write_bytes(b"".join(lines))
    shutil.copy(scans / "8.png", scans / "9.png")
    with pytest.raises(UserError, match="scans:2 is not the row that it was"):
        predict(model, scans, output)
    assert read_lines(output / "predictions.jsonl") == before
    write_rows(tmp_path / "predictions.jsonl", [{"mine": 1}])
    for folder, named in ((tmp_path, "did not write"), (scans / "out", "within data.path")):
        with pytest.raises(SystemExit, match="1"):
            main(["predict", *overrides(model, scans, folder)])
        assert named in capsys.readouterr().err


def test_tile_tables_that_fit_no_grid_give_transformers_replies(tiny, scans, tmp_path):
    lines = predict(tiny(grid=False), scans, tmp_path / "out")
    theirs = load_transformers(tiny(grid=False))
    for line in lines:
        image = Image.open(tmp_path / "out" / line["images"][0])
        assert line["prediction"] == their_reply(theirs, asking(QUESTION), [image], NEW_TOKENS)
    assert len(lines) == 5


def test_eval_scores_what_predict_wrote_as_it_scores_its_own_replies(model, tmp_path):
    data, keys = write_receipts(tmp_path / "data", 4, question="?"), {"max_new_tokens": NEW_TOKENS}
    lines = tiletune.predict(model, data=data, output_dir=tmp_path / "out", **keys)
    file = write_rows(tmp_path / "shuffled.jsonl", lines[::-1])
    outside, own = (
        tiletune.evaluate(data=data, predictions=file),
        tiletune.evaluate(model, data=data, **keys),
    )
    assert outside.scores[0].cer == own.scores[0].cer
    expected = pytest.approx([line["confidence"] for line in own.predictions], rel=1e-3, abs=0)
    assert [line["confidence"] for line in outside.predictions] == expected


def test_a_reply_that_loops_is_stopped_trimmed_and_marked(model, monkeypatch, capsys):
    tokens = load_transformers(model)[1].tokenizer.encode("Sum12", add_special_tokens=False)
    steps = (torch.tensor([[token], [-0.01]]) for token in chain(tokens, cycle(tokens[-2:])))
    monkeypatch.setattr(Sampling, "choose", lambda *_: next(steps))
    [line] = tiletune.predict(model, data=[{"question": "?"}], max_new_tokens=256)
    assert (line["prediction"], line["cut"], line["looped"]) == ("Sum12", True, True)
    assert line["confidence"] == pytest.approx(math.exp(-0.01 * 136), rel=1e-4)
    assert "1 of the replies kept repeating" in capsys.readouterr().out
