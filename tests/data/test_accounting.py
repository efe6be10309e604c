"""Everything in a row is trained on as it is meant, listed as ignored, or makes the row bad."""

import json
import shutil

import datasets
import pytest

from tests.data.rows import ACCENTED, chat, load, outline, refusal, table, write
from tiletune.config.schema import Columns, SourceConfig

DOG, PASTA = "img/dog.jpg", ACCENTED
IMAGE = {"type": "image"}
ASKED = {"role": "user", "content": "Q"}


def flat(question="Q", answer="A", **columns):
    return {"question": question, "answer": answer, **columns}


def answered(**fields):
    return {"messages": [ASKED, {"role": "assistant", "content": "A", **fields}]}


def text(words):
    return {"type": "text", "text": words}


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (flat(image_id="img/dog"), [DOG, "Q"]),
        (flat(image="img/dog"), [DOG, "Q"]),
        (flat(image=None, img_id="img/dog"), [DOG, "Q"]),
        (flat(image=PASTA, image_id="img/dog"), [PASTA, "Q"]),
        (flat(image=DOG, source_url="http://host.invalid/b.jpg", video_id="v"), [DOG, "Q"]),
        (flat(image=DOG, image_link="http://host.invalid/b.jpg"), [DOG, "Q"]),
        (flat(image=DOG, wiki_image="http://host.invalid/dog.jpg"), [DOG, "Q"]),
        (chat(f"1: <img>{DOG}</img>\n2: <img>{PASTA}</img>", "A"), ["1: ", DOG, "2: ", PASTA]),
        (chat(f"See ![a dog]({DOG}).", "A"), ["See ", DOG, "."]),
        (chat(f'<img alt="" src="{DOG}">Q', "A"), [DOG, "Q"]),
        (chat('Is <img src="logo.png"> valid?', "A"), ['Is <img src="logo.png"> valid?']),
        (
            chat("<image_01> or <image_00>", "A", image={"<image_00>": DOG, "<image_01>": PASTA}),
            [PASTA, " or ", DOG],
        ),
        (flat("Q <left>", image=json.dumps({"<left>": DOG, "<x>": PASTA})), [PASTA, "Q ", DOG]),
        (flat("Is <image 3> tasty?", image_1=DOG, image_3=PASTA), [DOG, "Is ", PASTA, " tasty?"]),
        (flat("<|image_2|>Q<|image_1|>", images=[DOG, PASTA]), [PASTA, "Q", DOG]),
        (flat("Q<|image|> and <|image|>?", images=[DOG, PASTA]), ["Q", DOG, " and ", PASTA, "?"]),
        (flat("Q<|vision_start|><|image_pad|><|vision_end|>", image=DOG), ["Q", DOG]),
        (chat([IMAGE, text("<image>\nQ")], "A", image=DOG), [DOG, "Q"]),
        (chat([{"type": "image_url", "value": DOG}, text("Q")], "A"), [DOG, "Q"]),
        ({"messages": [{**ASKED, "image": DOG}, *answered()["messages"][1:]]}, [DOG, "Q"]),
        (flat(has_image=False, num_images=0, image_width=9, videos=[], audio=None), ["Q"]),
    ],
)
def test_images_that_a_row_refers_to_are_attached(row, expected, folder):
    (read,) = load(write(folder / "a.jsonl", [row]))
    parts = [(folder / p).read_bytes() if p in (DOG, PASTA) else p for p in expected]
    assert outline(read) == [("user", *parts), ("assistant", "A")]


PAIR = {"chosen": {"from": "gpt", "value": "Yes"}, "rejected": {"from": "gpt", "value": "No"}}
BAD_ROWS = [
    (flat(image_id="gone"), "Column 'image_id' names it"),
    (flat(image_id="img/twin"), "the name of several files"),
    (flat(photoId=7), "column 'photoId' seems to hold an image"),
    (flat(image=None, scan="b.png"), "column 'scan' seems to hold an image"),
    (flat(image=DOG, after=PASTA), "column 'after' holds a further image"),
    (chat("<img>gone.jpg</img>Q", "A"), "image gone.jpg is missing"),
    (flat("<image 2>Q", image=DOG), "<image 2> has no image"),
    (flat("<|image|>Q"), "1 of <|image|> and the row lists 0"),
    (flat("<|image|>Q", images=[DOG, PASTA]), "1 of <|image|> and the row lists 2"),
    (flat(image=DOG, system="<image>"), "the system prompt has an image tag"),
    (flat(image=DOG, Video_Path="a.mp4"), "has video in column 'Video_Path'"),
    (flat(image=DOG, audios=["a.wav"]), "has audio in column 'audios'"),
    (flat(clip="a.mp4"), "column 'clip' refers to video or audio"),
    (flat(video_id="x7"), "column 'video_id' refers to video or audio"),
    (flat("<image><video>Q", image=DOG), "<video> tag"),
    (chat([IMAGE, text("<|audio|>Q")], "A", image=DOG), "<|audio|> tag"),
    (chat([IMAGE, {"video": "a.mp4"}], "A", image=DOG), "type 'video'"),
    (chat([IMAGE, {"type": "input_audio"}], "A", image=DOG), "type 'input_audio'"),
    (answered(audio={"id": "a"}), "has the field 'audio'"),
    (chat("Hi", "Hello", "Q", **PAIR), "preference pair"),
    (chat("Q", "A", rejected_response="B"), "preference pair"),
    ({"prompt": "Q", "chosen": "A", "rejected": "B"}, "preference pair"),
    (chat("Hi", "Hello", "Q", response="A"), "its answer is in column 'response'"),
    ({"prompt": "Q", "completion": "No", "label": False}, "column 'label' marks the answer as bad"),
    ({"prompt": "Q", "completion": "A", "label": 0}, "column 'label' marks the answer as bad"),
    (chat("Q", "A", label="False"), "column 'label' marks the answer as bad"),
    (chat("Q", "A", kto_tag=False), "column 'kto_tag' marks the answer as bad"),
    (flat(is_correct=0), "column 'is_correct' marks the answer as bad"),
    (flat(weight=0), "a weight other than 1"),
    (flat(sample_weight=2.5), "a weight other than 1"),
    (answered(loss_weight=0.5), "loss_weight 0.5"),
    (answered(loss_scale=0), "no assistant turn to train on"),
    (chat("Q", [text("A"), {**text("B"), "train": False}]), "a weight of its own"),
    ({"messages": [{**ASKED, "train": True}, *answered()["messages"]]}, "marked to be trained on"),
    (chat("Find <ref-object>", "At <bbox>.", objects={"ref": ["it"]}), "placeholder <ref-object>"),
    (chat("Where?", "<bbox>"), "the answer has the placeholder <bbox>"),
    (flat("Given {context}, why?", context="C"), "placeholder {context}"),
    (flat(answer=1, choices=["red", "teal"]), "may count from 0 or from 1"),
    (flat(answer="C", choices=["red", "teal"]), "the options end at B"),
    (answered(tool_calls=[{"function": {"name": "f", "arguments": "{"}}]), "should be an object"),
    (flat(answer="<image>\nA", image=DOG), "the answer has the placeholder <image>"),
    (flat(system="Look: <|image|>"), "the system prompt has an image tag"),
    (flat("<image>Q <image 2>", image=DOG), "<image 2> has no image"),
    (chat([IMAGE, text(f"<img>{PASTA}</img>")], "A", image=DOG), "</img> has no image"),
    (flat(meta={"scan": DOG}), "data.columns.image=meta.scan"),
    (flat(image=DOG, speech={"path": "a.wav"}), "column 'speech' refers to video or audio"),
    (flat(correct=False), "column 'correct' marks the answer as bad"),
    (flat(is_bad=1), "column 'is_bad' marks the answer as bad"),
    (flat(loss_mask=0), "a weight other than 1"),
    (flat(image=DOG, edited_image="http://host.invalid/b.jpg"), "'edited_image' holds a further"),
    (flat(image=DOG, image_b_url="http://host.invalid/b.jpg"), "'image_b_url' holds a further"),
]


@pytest.mark.parametrize(("row", "cause"), BAD_ROWS, ids=[cause for _, cause in BAD_ROWS])
def test_a_row_that_would_train_as_something_else_is_bad(row, cause, folder):
    for name in ("twin.png", "twin.jpg"):
        shutil.copy(folder / DOG, folder / "img" / name)
    line = refusal(write(folder / "a.jsonl", [flat(), row])).splitlines()[1]
    assert line.startswith("  a.jsonl:2: ")
    assert cause in line


def test_fields_that_agree_with_the_answer_change_nothing(tmp_path):
    rows = [
        flat(label=True, weight=1.0, kto_tag=True, rejected=False),
        flat(label=0, correct=0, loss=0.3, is_bad=0),
        chat("Q", "A", chosen=chat("Q", "A")["messages"], rejected=chat("Q", "B")["messages"]),
        answered(train=True, loss_weight=1.0),
    ]
    for row in load(write(tmp_path / "a.jsonl", rows)):
        assert [(turn.text, turn.supervised) for turn in row.turns] == [("Q", False), ("A", True)]
    assert load(write(tmp_path / "a.jsonl", [flat(answer="No.", label=False)]))[0].answers == (
        "No.",
    )


@pytest.mark.parametrize("switch", [{"loss_weight": 0.0}, {"train": False}, {"loss_mask": 0}])
def test_an_answer_that_is_switched_off_is_not_trained_on(switch, tmp_path):
    turns = [*answered(**switch)["messages"], *chat("Again", "B")["messages"]]
    pairs = [{"user": "Q", "assistant": "A", **switch}, {"user": "Again", "assistant": "B"}]
    for row in load(write(tmp_path / "a.jsonl", [{"messages": turns}, {"texts": pairs}])):
        assert [turn.text for turn in row.turns if turn.supervised] == ["B"]


def test_the_chosen_side_of_a_pair_is_learned_on_request(tmp_path):
    path = write(tmp_path / "a.jsonl", [chat("Hi", "Hello", "Q", **PAIR)])
    assert "ignore_columns" not in refusal(path)
    (row,) = load(path, columns=Columns(question="messages", answer="chosen"))
    assert [turn.text for turn in row.turns if turn.supervised] == ["Yes"]


def test_llama_factorys_names_for_verdicts_and_videos_are_honoured(tmp_path):
    write(tmp_path / "a.jsonl", [flat(ok=False), flat(film="x")])
    entry = {"file_name": "a.jsonl", "columns": {"kto_tag": "ok", "videos": "film"}}
    write(tmp_path / "dataset_info.json", json.dumps({"a": entry}))
    assert "'ok' marks the answer as bad" in refusal(tmp_path)
    assert "has video in column 'film'" in refusal(tmp_path)


@pytest.mark.parametrize(
    ("row", "shown"),
    [
        (flat(answer="B", options=["red", "teal"]), True),
        (flat(answer="(b)", choices="['red', 'teal']"), True),
        (flat(answer="B", options=["A. red", "B. teal"]), True),
        (flat(answer="B. teal", options={"A": "red", "B": "teal"}), True),
        (flat(answer="B", choices={"label": ["A", "B"], "text": ["red", "teal"]}), True),
        (flat(answer="B", B="teal", A="red", C=None), True),
        (chat("Q", "The answer is B.", option_a="red", option_b="teal"), True),
        (flat("Q\nA. red\nB. teal", "B", options=["red", "teal"]), True),
        (flat(answer="teal", options=["red", "teal"]), False),
    ],
)
def test_options_are_shown_once_where_the_answer_is_a_letter(row, shown, tmp_path):
    (read,) = load(write(tmp_path / "a.jsonl", [row]))
    assert read.turns[0].text == "Q" + "\nA. red\nB. teal" * shown


@pytest.mark.parametrize(
    "answers",
    [
        [{"shop": "Café", "total": 1.5, "paid": True, "items": [{"n": 2}], "tip": None}],
        [[1, 2, 30, 40], [0, 0, 0, 0], [7], []],
        [["cat"], ["cat", "dog"], []],
        [[{"text": "STOP", "bbox": [1, 2]}], [{"text": "GO", "bbox": [3, 4]}]],
        [{"type": "invoice", "role": "payer"}],
    ],
)
def test_structured_answers_are_written_as_by_pythons_json(answers, tmp_path):
    rows = [{"question": "Q", "output": answer} for answer in answers]
    write(tmp_path / "a.jsonl", rows)
    datasets.Dataset.from_list(rows).to_parquet(tmp_path / "a.parquet")
    expected = [json.dumps(answer, ensure_ascii=False) for answer in answers]
    for name in ("a.jsonl", "a.parquet"):
        assert [row.turns[1].text for row in load(tmp_path / name)] == expected


def test_an_assistants_content_may_be_structured_and_keeps_its_numbers(tmp_path):
    line = json.dumps(chat("Q", {"total": "N", "id": "007"})).replace('"N"', "1.50")
    assert load(write(tmp_path / "a.jsonl", line))[0].answers == ('{"total": 1.50, "id": "007"}',)


def test_lists_are_never_trained_in_two_ways(tmp_path):
    rows = [{"question": "Q", "output": ["cat"]}] * 300 + [{"question": "Q", "output": ["a", "b"]}]
    assert "a.jsonl:301: the answer is the list" in refusal(write(tmp_path / "a.jsonl", rows))


def test_prompt_and_system_go_to_rows_that_have_none(folder):
    rows = [
        {"image": DOG, "text": "A"},
        {"image": DOG, "answer": "A"},
        flat("", image=DOG, system=""),
        flat("<image>\n", image=DOG),
        chat([IMAGE], "A", image=DOG),
        {"messages": answered()["messages"][1:], "image": DOG},
    ]
    mix = [SourceConfig(str(write(folder / "b.csv", table(rows[1:2]))))]
    path = write(folder / "a.jsonl", [flat(image=DOG, system="Own"), *rows])
    own, *others = map(outline, load(path, prompt="P", system="S", mix=mix))
    dog = (folder / DOG).read_bytes()
    assert own == [("system", "Own"), ("user", dog, "Q"), ("assistant", "A")]
    assert others == [[("system", "S"), ("user", dog, "P"), ("assistant", "A")]] * 7
    assert "data.prompt" in refusal(path)
    assert "data.prompt has {text}, which no column fills in" in refusal(path, prompt="Say {text}")


def test_columns_and_rows_with_images_are_reported(folder):
    rows = [
        flat(image=DOG, caption="C", id=1),
        flat(hint="H", option1="O"),
        answered(reasoning="R"),
    ]
    dataset = load(write(folder / "a.jsonl", rows))
    assert dataset.summary() == "3 rows from a.jsonl, 1 with images"
    assert dataset.columns == (
        "read answer, image, messages, question; ignored a message's reasoning, caption, hint, id, "
        "option1. Warning: the answers may depend on hint, option1"
    )


def test_faults_that_differ_only_in_a_name_are_grouped(tmp_path):
    rows = [flat(image=f"{name}.png") for name in "abc"] + [
        chat("Q"),
        flat(image="my d.png"),
        flat(),
    ]
    _, missing, unanswered, _ = refusal(write(tmp_path / "a.jsonl", rows)).splitlines()
    assert missing.startswith("  a.jsonl:1: image a.png is missing")
    assert missing.endswith("(4 rows, also a.jsonl:2-3, 5)")
    assert unanswered == "  a.jsonl:4: no assistant turn"


def test_a_column_that_only_looks_like_more_is_ignored_on_request(folder):
    rows = [flat(image=DOG, Weight=2.5, video="a.mp4", tools=[{"name": "saw"}], after=PASTA)]
    path = write(folder / "a.jsonl", rows)
    ignored = []
    for name in ("video", "weight", "after"):
        message = refusal(path, ignore_columns=ignored)
        ignored = sorted([*ignored, name])
        assert f"set data.ignore_columns=[{','.join(ignored)}]" in message
    dataset = load(path, ignore_columns=[*ignored, "tools"])
    assert dataset.fingerprint == load(write(folder / "b.jsonl", [flat(image=DOG)])).fingerprint
    assert dataset.columns == "read answer, image, question; ignored Weight, after, tools, video"
    assert "Keep one" in refusal(path, ignore_columns=["after"], columns=Columns(image="After"))
