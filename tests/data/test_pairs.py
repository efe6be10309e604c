"""Preference pairs, in the forms of TRL, LLaMA-Factory and ms-swift."""

import json
from pathlib import Path

import pytest
from PIL import Image

from checkpoint.open import describe
from tests.data.rows import DATED_TEMPLATE, write
from tests.data.test_check_data import check as check
from tiletune.config.schema import Columns, DataConfig
from tiletune.data.conversation import BadRow
from tiletune.data.dataset import open_dataset
from tiletune.data.formats.preference import PairReader
from tiletune.data.processor import Processor
from tiletune.errors import UserError


def said(*texts, first=0):
    return [
        {"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(texts, first)
    ]


def shared(*texts, first=0):
    return [{"from": ("human", "gpt")[n % 2], "value": t} for n, t in enumerate(texts, first)]


def read(folder, row, name="a.jsonl", **keys):
    Image.new("RGB", (8, 8)).save(folder / "a.png")
    table = "\n".join(map(",".join, (row, row.values()))) if name.endswith(".csv") else None
    path = write(folder / name, table or [row])
    return open_dataset(DataConfig(str(path), **keys), reader=PairReader)


def outline(turns):
    def shown(part):
        return part if isinstance(part, str) else Path(part.name).name

    return [(list(map(shown, turn.parts)), turn.supervised) for turn in turns]


PROMPT = ("Hi", "Hello", "<image>Colour?")
GOOD, BAD = said("Teal", first=1), said("Red", first=1)
WHOLE = {"chosen": said(*PROMPT, "Teal"), "rejected": said(*PROMPT, "Red")}
TEXTS = {"chosen": "Teal", "rejected": "Red"}
FORMS = {
    "TRL, explicit": {"prompt": said(*PROMPT), "chosen": GOOD, "rejected": BAD},
    "TRL, answers as text": {"prompt": said(*PROMPT), **TEXTS},
    "TRL, implicit": WHOLE,
    "TRL, implicit beside copies": {"prompt": "Colour?", "messages": WHOLE["chosen"], **WHOLE},
    "TRL, prompt stated twice": {"prompt": said(*PROMPT), **WHOLE},
    "LLaMA-Factory, ShareGPT": {
        "conversations": shared(*PROMPT),
        "chosen": shared("Teal", first=1)[0],
        "rejected": shared("Red", first=1)[0],
    },
    "LLaMA-Factory, Alpaca": {
        "instruction": PROMPT[2],
        "input": "",
        "history": [PROMPT[:2]],
        **TEXTS,
    },
    "ms-swift": {"messages": WHOLE["chosen"], "rejected_response": "Red"},
    "ms-swift, a list": {"messages": WHOLE["chosen"], "rejected_response": BAD},
    "ms-swift, whole": {"messages": WHOLE["chosen"], "rejected_messages": WHOLE["rejected"]},
    "ms-swift, flat": {
        "query": PROMPT[2],
        "history": [PROMPT[:2]],
        "response": "Teal",
        "rejected_response": "Red",
    },
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_pair_and_scores_only_its_answers(tmp_path, form):
    [row] = read(tmp_path, FORMS[form] | {"images": ["a.png"]})
    prompt = [(["Hi"], False), (["Hello"], False), (["a.png", "Colour?"], False)]
    assert outline(row.turns) == [*prompt, (["Teal"], True)]
    assert outline(row.rejected) == [*prompt, (["Red"], True)]


def test_a_table_with_its_own_column_names(tmp_path):
    row = {"image": "a.png", "Ask": "Colour?", "Good": "Teal", "Bad": "1.50", "id": "7"}
    dataset = read(
        tmp_path, row, "a.csv", columns=Columns(question="Ask", chosen="good", rejected="bad")
    )
    assert [side.turns[-1].text for side in dataset[0].sides()] == ["Teal", "1.50"]
    assert dataset.columns == "read Ask, Bad, Good, image; ignored id"


def test_llama_factorys_renamed_columns(tmp_path):
    columns = {"prompt": "q", "chosen": "win", "rejected": "lose"}
    info = {"pairs": {"file_name": "a.json", "ranking": True, "columns": columns}}
    (tmp_path / "dataset_info.json").write_text(json.dumps(info))
    (tmp_path / "a.json").write_text(json.dumps([{"q": "Colour?", "win": "Teal", "lose": "Red"}]))
    [row] = open_dataset(DataConfig(str(tmp_path)), reader=PairReader)
    assert [side.turns[-1].text for side in row.sides()] == ["Teal", "Red"]


def test_the_fingerprint_covers_the_rejected_side(tmp_path):
    rows = ({"prompt": "Q", "chosen": "A", "rejected": worse} for worse in "BC")
    assert len({read(tmp_path, row).fingerprint for row in rows}) == 2


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"prompt": "Q", "chosen": "A", "rejected": "A"}, "are the same"),
        ({"prompt": "Q", "chosen": "A", "rejected": " "}, "the rejected answer is empty"),
        ({"prompt": "Q", "chosen": None, "rejected": "B"}, "the chosen answer is empty"),
        ({"prompt": "Q", "rejected": "B"}, "no chosen answer"),
        (TEXTS, "'chosen' is plain text, and there is no prompt"),
        ({"prompt": "Q", "chosen": ["A", "B"], "rejected": "C"}, "'chosen' has several answers"),
        ({"prompt": "Q", "answer": "A", "chosen": "", "rejected": "B"}, "chosen answer is empty"),
        (
            {"prompt": said("Q"), "chosen": said("P", "A", "Q", "B"), "rejected": BAD},
            "repeats a message of 'prompt'",
        ),
        ({"chosen": said("Q", "A"), "rejected": said("R", "B")}, "part at turn 1"),
        ({"prompt": "P", "chosen": said("Q", "A"), "rejected": said("Q", "B")}, "lacks the text"),
        ({"messages": said("Q", "A"), "prompt": "R", **TEXTS}, "could be the prompt"),
        ({"messages": said("Q", "A"), **TEXTS}, "neither side"),
        ({"prompt": "Q", **TEXTS, "rejected_images": ["a.png"]}, "images of its own"),
        ({"prompt": "Q", **TEXTS, "video": "a.mp4"}, "has video"),
        ({"prompt": "Q", **TEXTS, "chosen_response": "Blue"}, "data.columns.chosen"),
    ],
)
def test_what_is_no_pair_is_refused_by_its_cause(tmp_path, row, cause):
    with pytest.raises(UserError, match=f"a.jsonl:1: .*{cause}"):
        read(tmp_path, row)


def test_check_data_shows_both_sides(check):
    status, text = check([{"prompt": "Colour?", **TEXTS}], "train.objective=dpo")
    assert status == 0
    chosen, rejected = text.split("train.jsonl:1, rejected")
    assert "[[Teal<|eot_id|>]]" in chosen and "[[Red<|eot_id|>]]" in rejected


def test_a_pair_that_the_cut_leaves_unfit_is_dropped(llava, tmp_path):
    def sides(row, limit):
        config = DataConfig(max_tokens=limit, bad_rows="skip")
        processor = Processor(describe(str(llava())), config, "26 Jul 2024")
        return len(processor.prepare_samples(read(tmp_path, row)[0]))

    late = {"prompt": "Q", "chosen": "x" * 60 + "A", "rejected": "x" * 60 + "B"}
    assert [sides(late, limit) for limit in (200, 60)] == [2, 0]
    uneven = {
        "chosen": said("Q", "x" * 90, "<image>Colour?", "Teal"),
        "rejected": said("Q", "No", "<image>Colour?", "Red"),
        "images": ["a.png"],
    }
    assert [sides(uneven, limit) for limit in (200, 90)] == [2, 0]
    last = Processor(describe(str(llava())), DataConfig(supervise="last"), "26 Jul 2024")
    with pytest.raises(BadRow, match="part before their last answers"):
        last.check(read(tmp_path, uneven)[0])


def test_sides_with_the_same_tokens_are_a_bad_row_and_not_a_long_one(make_processor, tmp_path):
    trimming = DATED_TEMPLATE.replace("{{ turn.content }}", "{{ turn.content | trim }}")
    processor = make_processor(trimming.replace("- part.text if", "- part.text | trim if"))
    (row,) = read(tmp_path, {"prompt": "Q", "chosen": "Teal", "rejected": "Teal "})
    with pytest.raises(BadRow, match="have the same tokens"):
        processor.check(row)
