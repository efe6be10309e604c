"""A row is read only if it can mean one thing, and a refusal prints the keys that read it."""

import base64
import json
import shlex
import shutil

import datasets
import pandas as pd
import pytest
from PIL import Image

from tests.data.rows import chat, load, refusal, table, write
from tests.data.test_accounting import DOG, PASTA, flat
from tiletune.config.overrides import parse_value
from tiletune.config.schema import Columns, DataConfig
from tiletune.data.dataset import open_dataset
from tiletune.data.formats.preference import PairReader
from tiletune.data.formats.reader import RowReader
from tiletune.data.formats.unanswered import UnansweredReader
from tiletune.errors import UserError

DESCRIBE = "Describe this image."
PAIR = {"question": "Q?", "chosen": "A", "rejected": "B"}
RECEIPT = json.dumps({"menu": [{"name": "Iced tea"}, {"name": "Hot tea"}]})


def texts(dataset):
    return [[turn.text for turn in row.turns + row.rejected[-1:]] for row in dataset]


def opened(path, reader, **keys):
    return open_dataset(DataConfig(str(path), **keys), reader=reader)


def suggested(path, reader=RowReader):
    """The keys that the refusal prints, as a shell would pass them on."""
    with pytest.raises(UserError, match="The row is ") as caught:
        opened(path, reader)
    keys = str(caught.value).splitlines()[1].partition("Suggested keys: ")[2]
    pairs = (word.removeprefix("data.columns.").split("=") for word in shlex.split(keys))
    return Columns(**dict(pairs))


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"question_id": 1, "text": "Is it a dog?", "label": "yes"}, ["Is it a dog?", "yes"]),
        ({"text": "Count the dogs", "gt": 1}, ["Count the dogs", "1"]),
        ({"label": "dog", "artist": "Goya"}, [DESCRIBE, "dog"]),
        ({"Die Frage": "Was ist das", "Antwort": "Hund"}, ["Was ist das", "Hund"]),
        ({"query": {"en": "Q?", "de": "F?"}, "answer": "A"}, ["Q?", "A"]),
        ({"text": json.dumps(flat("Q?"))}, ["Q?", "A"]),
        ({"text": flat("Q?")}, ["Q?", "A"]),
        ({"text": json.dumps(PAIR)}, ["Q?", "A"]),
        ({"text": '{"total":1.50}'}, [DESCRIBE, '{"total":1.50}']),
        ({"text": json.dumps(chat("Q", "A")["messages"])}, ["Q", "A"]),
        ({"talk": chat("Q", "A")["messages"]}, ["Q", "A"]),
        (
            {"chosen": chat("Q", "A")["messages"], "rejected": chat("Q", "B")["messages"]},
            ["Q", "A"],
        ),
        (chat("Q", response="A"), ["Q", "A"]),
        ({"question": "Q?", "caption": "A dog.", "label": "A"}, ["Q?", "A"]),
        ({"label": "yes", "meta": {"question": "Q?"}}, ["Q?", "yes"]),
        (flat(answer=json.dumps({"chosen": "A", "rejected": "B"})), ["Q", "A"]),
        (flat('{"total": ""}'), ['{"total": ""}', "A"]),
        ({"ground_truth": RECEIPT}, [DESCRIBE, RECEIPT]),
        ({"former_path": "old/dog.jpg", "labels": "dog"}, [DESCRIBE, "dog"]),
    ],
)
@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet"])
def test_an_unclear_row_is_refused_with_keys_that_read_it(row, expected, name, folder):
    frame, path = pd.DataFrame([{"image": DOG, **row}]), folder / name
    if name == "a.csv":
        frame.map(lambda c: json.dumps(c) if isinstance(c, dict) else c).to_csv(path, index=False)
    elif name == "a.jsonl":
        frame.to_json(path, orient="records", lines=True)
    else:
        frame.to_parquet(path)
    (read,) = dataset = load(path, columns=suggested(path))
    assert (texts(dataset), len(read.images)) == ([expected], 1)


def test_a_large_file_with_unclear_columns_is_refused_by_its_first_rows(tmp_path):
    path = write(tmp_path / "a.csv", "Frage,Antwort\n" + "Was?,Hund\n" * 1000)
    assert refusal(path).startswith("The first 256 rows")
    assert suggested(path) == Columns(question="Frage", answer="Antwort")


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
@pytest.mark.parametrize("value", [3, True])
def test_a_whole_number_beside_text_may_be_its_answer(value, name, folder):
    rows = [{"image": DOG, "text": "Count the dogs.", "dogs": value}]
    path = write(folder / name, table(rows) if name == "a.csv" else rows)
    assert "'text' may be no caption, since the row also has 'dogs'" in refusal(path)


def test_bookkeeping_leaves_a_caption_a_caption(folder):
    extra = {"id": "a7", "imageId": 3, "source": "web", "url": "http://a.invalid/b.jpg", "sim": 0.3}
    rows = [
        {"image": DOG, "text": "A dog.", **extra},
        {"image": DOG, "caption": "A dog.", "by": "X"},
    ]
    assert texts(load(write(folder / "a.jsonl", rows))) == [[DESCRIBE, "A dog."]] * 2


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"query": "How many?", "label": ["14"], "human_or_machine": 0}, ["How many?", "14"]),
        ({"text": "1234", "confidence": 0.9}, [DESCRIBE, "1234"]),
        ({"text": "A dog.", "meta": {"source": "web"}}, [DESCRIBE, "A dog."]),
        ({"text": "{ 1 }"}, [DESCRIBE, "{ 1 }"]),
        ({"text": "{ }"}, [DESCRIBE, "{ }"]),
    ],
)
def test_charts_and_transcriptions_need_no_keys(row, expected, folder):
    assert texts(load(write(folder / "a.jsonl", [{"image": DOG, **row}]))) == [expected]


@pytest.mark.parametrize("reader", [RowReader, UnansweredReader])
@pytest.mark.parametrize("row", [{"text": "A dog."}, {"dog": 1, "cat": 0}, flat("")])
def test_a_row_with_an_empty_image_cell_needs_a_question(row, reader, folder):
    path = write(folder / "a.csv", table([{"image": image, **row} for image in (DOG, "")]))
    with pytest.raises(UserError, match=r"a\.csv:3: column 'image' names no image"):
        opened(path, reader, prompt="What?")
    assert texts(load(write(path, table([flat(image="")])))) == [["Q", "A"]]


@pytest.mark.parametrize("column", ["text", "Text", "problem"])
def test_predict_asks_a_question_that_stands_under_another_name(column, folder):
    path = write(folder / "a.jsonl", [{"question_id": 1, "image": DOG, column: "Is it a dog?"}])
    (row,) = opened(path, UnansweredReader, columns=suggested(path, UnansweredReader))
    assert row.prompt().turns[0].text == "Is it a dog?"


def test_a_refusal_does_not_ask_for_the_header_that_a_file_has(folder):
    path = write(folder / "a.csv", f"Export\nFoto;Frage;2031\n{DOG};Was?;Hund\n")
    assert "header" not in refusal(path)
    assert texts(load(path, columns=suggested(path))) == [["Was?", "Hund"]]


@pytest.mark.parametrize(
    "row",
    [
        {"text": "<|im_start|>User:<image>Q<end_of_utterance>\nAssistant: A<end_of_utterance>"},
        {"text": "### Human: Q\n### Assistant: A"},
        flat(answer="A<|eot_id|>"),
        flat("[INST] Q [/INST]"),
    ],
)
def test_text_that_is_already_templated_is_refused(row, folder):
    assert "chat template's markers" in refusal(write(folder / "a.jsonl", [{"image": DOG, **row}]))


def test_a_templated_side_of_a_pair_is_refused(tmp_path):
    path = write(tmp_path / "a.jsonl", [chat("Q", chosen="Assistant: A", rejected="Assistant: B")])
    with pytest.raises(UserError, match="chat template's markers"):
        opened(path, PairReader)


@pytest.mark.parametrize(
    "answer", ['["cat"]', "[1]", '[{"type": "text", "text": "a"}]', "<s>9</s> 7", "User: ann"]
)
def test_an_answer_that_is_text_in_json_stays_as_written(answer, tmp_path):
    assert texts(load(write(tmp_path / "a.jsonl", [flat(answer=answer)]))) == [["Q", answer]]


@pytest.mark.parametrize(
    "columns",
    [
        {"source": "report.docx"},
        {"clip": "a.mp4"},
        {"mask": "dog.jpg"},
        {"ocr": "words.txt"},
        {"after": "gone.png"},
        {"meta": json.dumps({"views": [PASTA]})},
        {"image_path": PASTA},
        {"answer": PASTA},
    ],
)
def test_a_file_that_is_named_and_not_shown_makes_the_row_bad(columns, folder):
    shutil.copy(folder / PASTA, folder / "dog.jpg")
    write(folder / "words.txt", "a dog")
    path, (name,) = write(folder / "a.jsonl", [flat(image=DOG) | columns]), columns
    assert f"a.jsonl:1: column {name!r}" in refusal(path)


@pytest.mark.parametrize("reader", [RowReader, UnansweredReader])
@pytest.mark.parametrize("column", ["mask", "", "My mask, [2]", "it's"])
def test_the_printed_key_ignores_the_column(column, reader, folder):
    path = write(folder / "a.jsonl", [flat(image=DOG) | {column: PASTA}])
    with pytest.raises(UserError) as caught:
        opened(path, reader)
    (pasted,) = shlex.split(str(caught.value).splitlines()[1].rpartition(", set ")[2])
    (name,) = parse_value(*pasted.split("=", 1))
    assert len(opened(path, reader, ignore_columns=[name])) == 1


def test_a_further_image_beside_an_embedded_one_makes_the_row_bad(folder):
    dog, pasta = (base64.b64encode((folder / name).read_bytes()).decode() for name in (DOG, PASTA))
    for other in (pasta, f"data:image/jpeg;base64,{pasta}", PASTA):
        assert "column 'after'" in refusal(
            write(folder / "a.jsonl", [flat(image=dog, after=other)])
        )
    origins = flat(image=dog, path=DOG, scan="report.pdf/3.jpg")
    assert len(load(write(folder / "a.jsonl", [origins]))) == 1


def test_a_page_column_beside_a_whole_document_makes_the_row_bad(tmp_path):
    page = Image.new("RGB", (8, 8))
    page.save(tmp_path / "a.pdf", save_all=True, append_images=[page])
    assert "may pick a page" in refusal(write(tmp_path / "a.jsonl", [flat(pdf="a.pdf", page=2)]))
    assert len(load(write(tmp_path / "a.jsonl", [flat(pdf="a.pdf#page=2", page=2)]))) == 1


def test_an_image_in_a_system_prompt_is_not_dropped(folder):
    system = [{"text": "S"}, {"type": "image", "source": {"type": "url", "url": DOG}}]
    assert "should be text" in refusal(write(folder / "a.jsonl", [chat("Q", "A", system=system)]))


def test_a_record_of_where_the_image_came_from_is_no_further_file(folder):
    row = flat(image=DOG, original="raw/dog.png", file_name="7.jpg", site="example.org")
    assert len(load(write(folder / "a.jsonl", [row]))[0].images) == 1


def test_a_choice_is_judged_for_the_whole_column(tmp_path):
    counts = [flat(answer=1, choices=["2", "1", "3"])] * 300
    by_position = write(tmp_path / "a.jsonl", [*counts, flat(answer=0, choices=["red", "teal"])])
    assert "301 of 301 rows" in refusal(by_position, bad_rows="skip")
    by_text = write(tmp_path / "b.jsonl", [*counts, flat(answer="red", choices=["red", "teal"])])
    assert texts(load(by_text))[0] == ["Q", "1"]
    rows = [flat(options=["B", "A"]), flat(options=["red", "teal"])]
    assert texts(load(write(tmp_path / "c.jsonl", rows)))[0] == ["Q\nA. B\nB. A", "A"]


@pytest.mark.parametrize(
    ("column", "answers"),
    [
        ("answer", [["teal", "cyan", "cyan"], ["red"]]),
        ("output", [["cat", "dog"], ["cat"], []]),
        ("output", [[1, 2, 30, 40], [{"x": "it's"}]]),
        ("label", [["dog"], ["a dog", "one dog"]]),
    ],
)
def test_a_list_in_a_csv_cell_is_what_it_is_in_json(column, answers, folder):
    rows = [{"image": DOG, "question": "Q", column: answer} for answer in answers]
    keys = {"columns": Columns(answer=column)} if column == "answer" else {}
    pd.DataFrame(rows).to_csv(folder / "pandas.tsv", sep="\t", index=False)
    paths = write(folder / "a.jsonl", rows), write(folder / "a.csv", table(rows))
    expected, *others = (
        [(row.turns, row.answers) for row in load(path, **keys)]
        for path in (*paths, folder / "pandas.tsv")
    )
    assert others == [expected] * 2


@pytest.mark.parametrize("column", ["answer", "answers"])
@pytest.mark.parametrize("items", [["a", "b"], ["it's", "b"]])
def test_a_list_as_numpy_prints_it_is_refused(column, items, tmp_path):
    datasets.Dataset.from_list([{"question": "Q", column: items}]).to_csv(tmp_path / "a.csv")
    assert "without commas" in refusal(tmp_path / "a.csv")


def test_brackets_that_only_python_would_parse_stay_as_written(tmp_path):
    answers = ["[1,000]", "[0x10, 1_0]", "[1], [2]", "['a'], ['b']", "[(1, 2.50)]", "[...]"]
    path = write(tmp_path / "a.csv", table([flat(answer=answer) for answer in answers]))
    assert texts(load(path)) == [["Q", answer] for answer in answers]


def test_one_hot_columns_give_the_names_of_their_classes(folder):
    classes = pd.Series(["dog", "pasta|dog"]).str.get_dummies()
    classes.astype(float).assign(filename=[DOG, PASTA]).to_csv(folder / "a.csv")
    assert texts(load(folder / "a.csv")) == [[DESCRIBE, "dog"], [DESCRIBE, "dog, pasta"]]


@pytest.mark.parametrize("name", ["text", "label", "Caption", "target"])
def test_a_class_that_could_be_the_answer_is_refused_with_a_key_for_each_meaning(name, folder):
    path = write(folder / "a.csv", f"filename,{name},table\n{DOG},1,0\n")
    assert f"columns.answer={name}. For the classes, data.columns.answer=''" in refusal(path)
    assert texts(load(path, columns=Columns(answer=name))) == [[DESCRIBE, "1"]]
    assert texts(load(path, columns=Columns(answer=""))) == [[DESCRIBE, name]]


@pytest.mark.parametrize("reader", [RowReader, UnansweredReader])
def test_classes_that_are_letters_are_no_options(reader, folder):
    (row,) = opened(write(folder / "a.csv", f"filename,A,B,C\n{DOG},0,1,0\n"), reader)
    assert row.turns[0].text == DESCRIBE


RATED = [{"response": "A", "rating": 5}, {"response": "B", "rating": 1}]


@pytest.mark.parametrize(
    "completions", [RATED, json.dumps(RATED), pd.DataFrame(RATED).to_dict("list")]
)
def test_a_path_leads_into_lists_objects_and_json_text(completions, folder):
    row = {"meta": {"File": DOG}, "query": '{"en": "Q"}', "completions": completions}
    columns = Columns(image="meta.file", question="query.en")
    columns.chosen, columns.rejected = "completions.0.response", "completions.-1.response"
    (pair,) = dataset = opened(write(folder / "a.jsonl", [row]), PairReader, columns=columns)
    assert (texts(dataset), len(pair.images)) == ([["Q", "A", "B"]], 1)


def test_a_path_that_leads_nowhere_is_named(tmp_path):
    path = write(tmp_path / "a.jsonl", [flat({"en": "Q"})])
    message = refusal(path, columns=Columns(question="question.fr"))
    assert "no column 'question.fr'" in message and "data.columns.question=question.en" in message


def test_a_pair_in_one_cell_is_a_pair_and_rated_answers_are_not(tmp_path):
    path = write(tmp_path / "a.jsonl", [{"text": json.dumps(PAIR)}])
    assert texts(opened(path, PairReader)) == [["Q?", "A", "B"]]
    assert "it is a preference pair" in refusal(path)
    with pytest.raises(UserError, match="'completions' holds rated answers"):
        opened(write(path, [{"prompt": "Q", "completions": RATED}]), PairReader)


LABELS = ['"RED" 7', "007", "[1]", "text", 'a, "b"']


@pytest.mark.parametrize("separator", ["\t", ",", ";", "|"])
def test_labels_that_pandas_saves_without_a_header_are_read_back(separator, folder):
    frame = pd.DataFrame({"image": DOG, "text": [*LABELS, "two\nlines"]})
    frame.to_csv(folder / "a.txt", sep=separator, header=False, index=False)
    assert texts(load(folder / "a.txt")) == [[DESCRIBE, label] for label in frame["text"]]


@pytest.mark.parametrize("separator", ["\t", " "])
@pytest.mark.parametrize("labels", [LABELS, ['"RED"']])
def test_quotes_in_a_label_file_are_part_of_the_text(separator, labels, folder):
    path = write(folder / "a.txt", "".join(f"{DOG}{separator}{label}\r\n" for label in labels))
    assert texts(load(path)) == [[DESCRIBE, label] for label in labels]


@pytest.mark.parametrize("separator", ["\t", " "])
@pytest.mark.parametrize("label", ["one, text, two", "12.500", "a; b; c"])
def test_the_first_label_does_not_change_how_a_label_file_is_read(separator, label, folder):
    path = write(folder / "a.txt", f"{DOG}{separator}{label}\n{DOG}{separator}dog\n")
    assert texts(load(path)) == [[DESCRIBE, label], [DESCRIBE, "dog"]]


@pytest.mark.parametrize("title", ["Pages of report.pdf", "1.jpg and others,"])
def test_a_title_that_names_a_file_is_no_label(title, folder):
    assert texts(load(write(folder / "a.csv", f"{title}\nimage,text\n{DOG},A\n"))) == [
        [DESCRIBE, "A"]
    ]


def test_columns_without_a_header_are_named_by_position(folder):
    path = write(folder / "a.csv", f"7,{DOG},Which?,1\n")
    assert suggested(path) == Columns(image="1", question="2", answer="3")
    assert texts(load(path, columns=suggested(path))) == [["Which?", "1"]]
    headed = write(folder / "b.csv", "question,answer\nQ,A\n")
    assert "no column '0'" in refusal(headed, columns=Columns(question="0", answer="1"))


def test_a_data_file_that_its_name_holds_out_is_reported(tmp_path):
    for name in ("xray.jsonl", "blood_test.jsonl"):
        write(tmp_path / name, [flat()])
    assert "passed over 1 file (first: blood_test.jsonl)" in load(tmp_path).summary()
