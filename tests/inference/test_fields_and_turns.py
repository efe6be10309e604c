"""JSON answers by field, every turn of a chat, and groups."""

import json

import pytest
from PIL import Image

from tests.support.oracle import load_transformers
from tests.support.receipts import read_lines, their_reply, write_receipts, write_rows
from tests.support.runs import IMAGE, chat, overrides, text
from tiletune.cli import main
from tiletune.inference.metrics import mean_scores, score_reply

ANSWER = '{"shop": {"name": "Deli"}, "total": 12.50, "items": [{"n": "tea"}, {"n": "jam"}]}'
FIELDS = ("shop.name", "total", "items[].n")


@pytest.mark.parametrize(
    ("reply", "valid", "wrong", "anls"),
    [
        (' {"total":"12.50","items":[{"n":"TEA"},{"n":"jam"}],"shop":{"name":"deli"}}', 1, [], 1),
        (ANSWER.replace("12.50", "98.76"), 1, ["total"], 3 / 4),
        (ANSWER.replace("12.50", "12.5"), 1, ["total"], 3.8 / 4),
        (ANSWER.replace(', {"n": "jam"}', ""), 1, ["items[].n"], 3 / 4),
        (ANSWER.replace("}]", '}, {"n": "egg"}]'), 1, ["items[].n"], 4 / 5),
        (ANSWER.replace("}]", '}], "tip": 1'), 1, [], 4 / 5),
        (ANSWER[:-1], 0, FIELDS, 0),
        (ANSWER.replace("12.50", "NaN"), 0, FIELDS, 0),
        (f"[{ANSWER}]", 0, FIELDS, 0),
        pytest.param("[" * 100_000, 0, FIELDS, 0, id="deep"),
    ],
)
def test_a_json_answer_is_scored_by_its_values(reply, valid, wrong, anls):
    score = score_reply(reply, [ANSWER])
    assert (score["json_valid"], score["exact_match"]) == (valid, anls == 1)
    assert score["anls"] == pytest.approx(anls)
    found = {name: field["exact_match"] for name, field in score["fields"].items()}
    assert found == {name: name not in wrong for name in FIELDS}


def test_a_fields_mean_is_over_the_answers_that_have_it():
    pairs = [('{"a": 1}', '{"a": 1}'), ("no", '{"a": 1, "b": 2}'), ("yes", "yes")]
    means = mean_scores([score_reply(reply, [answer]) for reply, answer in pairs])
    assert (means["exact_match"], means["json_valid"]) == (pytest.approx(2 / 3), 0.5)
    assert {name: field["anls"] for name, field in means["fields"].items()} == {"a": 0.5, "b": 0}


def test_every_turn_is_scored_as_transformers_answers_it_and_grouped(idefics3, tmp_path, capsys):
    model, folder = idefics3("smolvlm"), write_receipts(tmp_path / "data", 2).parent
    reference, images = load_transformers(model), [Image.open(folder / f"{n}.png") for n in (8, 9)]
    turns = [IMAGE, text("One?")], '{"a": 1}', [text("And "), IMAGE], "Two."
    long = chat(*turns, images=["8.png", "9.png"])
    first, second, short = (
        their_reply(reference, messages, images, 5)
        for messages in (long["messages"][:1], long["messages"][:3], chat("Q?")["messages"])
    )
    rows = [long | {"shop": "x", "anls": "mine"}, chat("Q?", short) | {"shop": 7}]
    pairs = overrides(model, write_rows(folder / "chat.jsonl", rows), tmp_path / "out")
    command = ["eval", *pairs, "--max-new-tokens=5"]

    main(command)
    said = capsys.readouterr().out
    assert "Left out 1 earlier assistant turn" in said
    main([*command, "--turns=all", "--group-by=shop"])
    assert "Left out" not in capsys.readouterr().out
    lines = read_lines(tmp_path / "out" / "predictions.jsonl")
    assert [(line["turn"], line["prediction"]) for line in lines] == [
        (1, first),
        (2, second),
        (1, short),
    ]
    carried = [lines[0][key] for key in ("question", "images", "shop", "row.anls", "answers")]
    assert carried == ["One?", [str(folder / "8.png")], "x", "mine", ['{"a": 1}']]
    [scores] = json.loads((tmp_path / "out" / "scores.json").read_text())
    assert (scores["samples"], scores["replies"], scores["json_valid"]) == (2, 3, 0)
    assert scores["fields"] == {"a": {"exact_match": 0, "anls": 0}}
    groups = {name: (g["replies"], g["exact_match"]) for name, g in scores["groups"].items()}
    assert groups == {"x": (2, 0), "7": (1, 1)}

    with pytest.raises(SystemExit, match="1"):
        main([*command, "--group-by=shops"])
    assert "no row has it. Use one of: messages, images, shop" in capsys.readouterr().err
