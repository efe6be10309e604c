import base64
import gzip
import json
import zipfile
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.data.rows import (
    ACCENTED,
    FACTS,
    FLAT,
    chat,
    facts,
    jsonl,
    load,
    outline,
    refusal,
    samples,
    table,
    write,
)
from tiletune.config.schema import Columns

DOG = "img/dog.jpg"


def text(words):
    return {"type": "text", "text": words}


def data_uri(path):
    return "data:image/jpeg;base64," + base64.b64encode(Path(path).read_bytes()).decode()


def spoken(*texts):
    return [{"from": ("human", "gpt")[i % 2], "value": value} for i, value in enumerate(texts)]


SHAPES = {
    "openai": lambda i, q, a: chat([{"type": "image_url", "image_url": {"url": i}}, text(q)], a),
    "trl": lambda i, q, a: chat([{"type": "image"}, text(q)], [text(a)], images=[i]),
    "trl own image": lambda i, q, a: chat([{"type": "image", "image": i}, text(q)], [text(a)]),
    "trl strings": lambda i, q, a: chat(q, a, image=i),
    "trl completion": lambda i, q, a: {
        "prompt": [{"role": "user", "content": q}],
        "completion": [{"role": "assistant", "content": a}],
        "images": [i],
    },
    "llava": lambda i, q, a: {"id": "7", "image": i, "conversations": spoken(f"<image>\n{q}", a)},
    "llama-factory": lambda i, q, a: chat(f"<image>{q}", a, images=[i]),
    "alpaca": lambda i, q, a: {"instruction": q, "input": "", "output": a, "images": [i]},
    "swift": lambda i, q, a: {"system": "", "query": q, "response": a, "history": [], "image": i},
    "swift pairs": lambda i, q, a: {"conversation": [{"human": q, "assistant": a}], "images": [i]},
    "imagefolder": lambda i, q, a: {"file_name": i, "question": q, "answer": a},
    "cauldron": lambda i, q, a: {
        "images": [{"bytes": None, "path": i}],
        "texts": [{"user": q, "assistant": a, "source": "demo"}],
    },
    "flat": lambda i, q, a: {"image": i, "question": q, "answer": a},
    "flat answers": lambda i, q, a: {"image": i, "query": q, "answers": ["other", a, a]},
}


def arrow(rows):
    """As `datasets` stores rows, which is as JSON text where a field's type varies."""
    return datasets.Dataset.from_list(rows, on_mixed_types="use_json")


def save_arrow_file(path, rows):
    content = arrow(rows).data.table
    options = pa.ipc.IpcWriteOptions(compression="zstd")
    with pa.ipc.new_file(path, content.schema, options=options) as writer:
        writer.write_table(content, max_chunksize=3)


def save_parts(path, rows):
    write(path / "part-2.jsonl", rows[:1])
    write(path / "part-10.json", json.dumps(rows[1:]))


CONTAINERS = {
    "a.jsonl": write,
    "a.json": lambda path, rows: write(path, json.dumps(rows, indent=2)),
    "a.csv": lambda path, rows: write(path, table(rows)),
    "a.tsv": lambda path, rows: write(path, table(rows, delimiter="\t")),
    "a.jsonl.gz": lambda path, rows: write(path, gzip.compress(jsonl(rows).encode())),
    "a.csv.gz": lambda path, rows: write(path, gzip.compress(table(rows).encode())),
    "a.parquet": lambda path, rows: pq.write_table(arrow(rows).data.table, path, row_group_size=3),
    "a.arrow": save_arrow_file,
    "saved": lambda path, rows: arrow(rows).save_to_disk(path),
    "parts": save_parts,
}


@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape_and_container_gives_the_same_tokens_labels_and_pixels(
    shape, folder, make_processor
):
    processor = make_processor(real=True)
    plain = load(write(folder / "plain.jsonl", [SHAPES["trl"](*fact) for fact in FACTS]))
    assert list(map(outline, plain)) == facts(folder)
    expected = samples(plain, processor)
    for name, save in CONTAINERS.items():
        save(folder / name, [SHAPES[shape](*fact) for fact in FACTS])
        assert samples(load(folder / name, image_root=str(folder)), processor) == expected, name


def test_embedded_images_equal_their_files(folder):
    rows = [{**row, "image": (folder / row["image"]).read_bytes()} for row in FLAT]
    pq.write_table(pa.Table.from_pylist(rows), folder / "raw.parquet")
    arrow(rows).cast_column("image", datasets.Image()).to_parquet(folder / "struct.parquet")
    uris = [(data_uri(folder / i), q, a) for i, q, a in FACTS]
    write(folder / "openai.jsonl", [SHAPES["openai"](*fact) for fact in uris])
    write(folder / "uris.csv", table([SHAPES["flat"](*fact) for fact in uris]))
    write(folder / "bare.jsonl", [SHAPES["flat"](i.split(",")[1], q, a) for i, q, a in uris])
    for name in ("raw.parquet", "struct.parquet", "openai.jsonl", "uris.csv", "bare.jsonl"):
        assert list(map(outline, load(folder / name))) == facts(folder), name


def test_images_are_read_from_a_zip_as_datasets_points_into_it(folder):
    with zipfile.ZipFile(folder / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for name in (DOG, ACCENTED):
            archive.write(folder / name, name)
    rows = [{**row, "image": {"path": f"zip://{row['image']}::{folder}/a.zip"}} for row in FLAT]
    assert list(map(outline, load(write(folder / "a.jsonl", rows)))) == facts(folder)


def test_shapes_agree_on_several_turns_and_images_and_a_system_prompt(folder, make_processor):
    images, system = [DOG, ACCENTED], {"role": "system", "content": "Be brief."}
    parts = [{"type": "image"}, {"type": "image"}, text("Q1")]
    rows = [
        {"messages": [system, *chat(parts, "A1", "Q2", "A2")["messages"]], "images": images},
        chat("<image><image>Q1", "A1", "Q2", "A2", images=images, system="Be brief."),
        {
            "conversations": [
                {"from": "system", "value": "Be brief."},
                *spoken("<image>\n<image>\nQ1", "A1", "Q2", "A2"),
            ],
            "image": images,
        },
        *(
            {**row, "system": "Be brief."}
            for row in (
                {
                    "query": "Q2",
                    "response": "A2",
                    "history": [["<image>Q1", "A1"]],
                    "images": images,
                },
                {"texts": {"user": ["Q1", "Q2"], "assistant": ["A1", "A2"]}, "file_names": images},
                chat("Q1", "A1", "Q2", "A2", image_1=DOG, image_2=ACCENTED, image_3=None),
            )
        ),
    ]
    first, *others = samples(load(write(folder / "a.jsonl", rows)), make_processor())
    assert len(first[2]) == 2
    assert others == [first] * 5


@pytest.mark.parametrize(
    ("question", "images", "expected"),
    [
        ("Q\n<image>", 1, ["Q", 0]),
        ("Q\n<image>\n<image>\n", 2, ["Q", 0, 1]),
        ("Left: <image> right: <image>?", 2, ["Left: ", 0, " right: ", 1, "?"]),
        ("Q<image>", 2, [0, "Q", 1]),
        ("<|image|>Q", 1, [0, "Q"]),
        ([{"type": "image"}, text("Is <image> a tag?")], 1, [0, "Is <image> a tag?"]),
    ],
)
def test_images_stand_at_their_placeholders(question, images, expected, folder):
    names = [DOG, ACCENTED][:images]
    (row,) = load(write(folder / "a.jsonl", [chat(question, "<image> is SVG", images=names)]))
    parts = [p if isinstance(p, str) else (folder / names[p]).read_bytes() for p in expected]
    assert outline(row) == [("user", *parts), ("assistant", "<image> is SVG")]


def test_columns_are_mapped_by_name(folder):
    rows = [{"Foto": i, "Frage": q, "Antwort": a, "answer": "no"} for i, q, a in FACTS]
    path = write(folder / "a.csv", table(rows))
    columns = Columns(image="foto", question="Frage", answer="Antwort")
    assert list(map(outline, load(path, columns=columns))) == facts(folder)
    assert "data.columns.question" in refusal(path)
    assert "no column 'Fragen'" in refusal(path, columns=Columns(question="Fragen"))


def test_an_image_column_with_an_unusual_name_is_never_silently_ignored(folder):
    path = write(folder / "a.jsonl", [chat("Q", "A", photo=DOG)])
    assert "data.columns.image=photo" in refusal(path)
    assert "data.columns.image=photo" in refusal(path, columns=Columns(image="foto"))
    assert len(load(path, columns=Columns(image="photo"))[0].images) == 1
    assert load(path, columns=Columns(image=""))[0].images == []


def test_the_image_folder_is_suggested(folder):
    path = write(folder / "annotations/a.jsonl", FLAT)
    assert f"Did you mean data.image_root={folder}?" in refusal(path)
    assert list(map(outline, load(path, image_root=str(folder)))) == facts(folder)


def test_llama_factory_info_renames_columns_and_roles(folder):
    rows = [
        {"talk": [{"who": "A", "said": q}, {"who": "B", "said": a}], "pics": [i]}
        for i, q, a in FACTS
    ]
    write(folder / "mine.json", json.dumps(rows))
    write(folder / "other.json", json.dumps(FLAT[:1]))
    tags = {"role_tag": "who", "content_tag": "said", "user_tag": "A", "assistant_tag": "B"}
    columns = {"messages": "talk", "images": "pics"}
    info = {
        "mine": {"file_name": "mine.json", "columns": columns, "tags": tags},
        "other": {"file_name": "other.json"},
    }
    write(folder / "dataset_info.json", json.dumps(info))
    assert list(map(outline, load(folder, subset="mine"))) == facts(folder)
    assert list(map(outline, load(folder / "mine.json"))) == facts(folder)
    assert "lists mine, other. Choose one with data.subset" in refusal(folder)
    assert "has no test split" in refusal(folder, subset="mine", split="test")


def test_an_imagefolder_of_captions_gets_the_caption_prompt(folder):
    write(folder / "train/metadata.csv", "file_name,text\n../img/dog.jpg,A dog.\n")
    write(folder / "train/notes.json", "{}")
    write(folder / "test/metadata.jsonl", [{"file_name": "../img/dog.jpg", "text": "Held out."}])
    (row,) = load(folder, caption_prompt="What?")
    assert [turn.text for turn in row.turns] == ["What?", "A dog."]
    assert [row.answers for row in load(folder, split="test")] == [("Held out.",)]


def test_a_class_label_is_trained_by_name(folder):
    label = datasets.ClassLabel(names=["cat", "dog"])
    rows = arrow([{"image": DOG, "label": 1}]).cast_column("label", label)
    rows.to_parquet(folder / "a.parquet")
    assert load(folder / "a.parquet")[0].answers == ("dog",)


def test_evaluation_gets_the_prompt_and_every_accepted_answer(folder):
    votes = [{"answer": word} for word in ("two", "2", "2")]
    rows = [{"question": "How many?", "answers": votes}, chat("Q1", "A1", "Q2", "A2")]
    voted, talk = load(write(folder / "a.jsonl", rows))
    assert (voted.turns[-1].text, voted.answers) == ("2", ("two", "2"))
    assert [turn.text for turn in talk.prompt().turns] == ["Q1", "A1", "Q2"]
    assert talk.answers == ("A2",)


def test_weight_zero_and_a_trl_prompt_are_not_trained_on(folder):
    turns = chat("Q1", "A1", "Q2", "A2")["messages"]
    rows = [
        {"messages": [turns[0], {**turns[1], "weight": 0}, turns[2], {**turns[3], "weight": 1}]},
        {"messages": [turns[0], {**turns[1], "loss": False}, *turns[2:]]},
        {"prompt": turns[:3], "completion": turns[3:]},
    ]
    trained = [
        [t.text for t in row.turns if t.supervised] for row in load(write(folder / "a.jsonl", rows))
    ]
    assert trained == [["A2"]] * 3


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (chat("Q", "A", images=["img/cat.jpg"]), "image img/cat.jpg is missing"),
        (chat("Q", "A", images=["img"]), "is empty or not a file"),
        (chat("<image><image>", "A", images=[DOG]), "more placeholders (2) than images (1)"),
        (chat([{"type": "image"}], "A"), "more placeholders (1) than images (0)"),
        (chat([{"type": "image"}], "A", images=[DOG] * 2), "more images (2) than placeholders (1)"),
        (chat("Q"), "no assistant turn"),
        (chat("Q", " "), "the answer is empty"),
        (chat("Q", None), "has no content"),
        (chat("", "A"), "no user turn"),
        (chat([{"type": "audio"}], "A"), "Only text and images"),
        (chat("Q", "A", videos=["a.mp4"]), "has video in column 'videos'"),
        (chat("Q", "cut \ud83d"), "half a character"),
        (chat([10, 20], "A"), "Write it as a string"),
        (chat({"value": 5, "unit": "kg"}, "A"), "Write it as a string"),
        ({"messages": [{"role": "narrator", "content": "x"}]}, "role 'narrator' is unknown"),
        ({"question": "Where?", "answer": ["here", "there"]}, "the answer is the list"),
        ({"question": "Q", "answer": "A", "response": "B"}, "both 'answer' and 'response'"),
        ({"image": DOG, "question": "", "answer": "A"}, "the question is empty"),
        ({"image": "data:image/png;base64,A", "text": "A"}, "not valid base64"),
        ({"text": "A"}, "a caption but no image"),
        ({"a": 1}, "The row is {'a': '1'}"),
        (7, "should be an object"),
        (chat("Q", "A", images=[DOG] * 257), "limit of 256 images"),
        (chat("Q" * 2_000_001, "A"), "over the limit of 2,000,000"),
        (chat("Q", "A", note=json.loads("[" * 101 + "]" * 101)), "limit of 100 levels"),
    ],
)
def test_a_bad_row_is_named_with_its_cause(row, cause, folder):
    path = write(folder / "train.jsonl", jsonl([chat("Q", "A"), row], ensure_ascii=True))
    (line,) = [line for line in refusal(path).splitlines() if "train.jsonl:" in line]
    assert line.startswith("  train.jsonl:2: ")
    assert cause in line
