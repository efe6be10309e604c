"""Labels that are folders' names, .gt.txt files, or rows under their ids."""

import json
import tarfile

import pandas as pd
import pytest
from torchvision.datasets import ImageFolder

from tests.data.rows import FLAT, facts, load, outline, refusal, write
from tests.support.documents import by_reportlab, encoded, pictures
from tiletune.config.schema import SourceConfig
from tiletune.data.files.discovery import held_out_split

PNG = encoded(pictures()[0], "PNG")


def tree(folder, *names):
    for name in names:
        write(folder / name, f"Text of {name}\n" if name.endswith(".txt") else PNG)
    return folder


def labels(path, **keys):
    return sorted((row.images[0].source, row.answers[0]) for row in load(path, **keys))


def torchvisions(folder):
    dataset = ImageFolder(str(folder))
    return sorted((path, dataset.classes[number]) for path, number in dataset.samples)


CLASSES = ("007/1.png", "bad/1.png", "bad/2.png", "test_tube/1.png", "train/1.png")


def test_class_folders_give_torchvisions_labels(tmp_path):
    flat = tree(tmp_path / "flat", *CLASSES, "bad/Thumbs.db", "LICENSE")
    assert labels(flat, prompt="Which?") == torchvisions(flat)
    assert "passed over 1 file (first: bad/Thumbs.db)" in load(flat, prompt="Which?").summary()
    assert held_out_split("data", SourceConfig(str(flat)), ["test"]) is None
    split = tree(tmp_path / "split", *(f"Train/{name}" for name in CLASSES), "val/bad/3.png")
    tree(split, "test/unlabelled.png")
    assert labels(split, prompt="Which?") == torchvisions(split / "Train")
    assert labels(split, prompt="Which?", split="validation") == torchvisions(split / "val")
    assert held_out_split("data", SourceConfig(str(split)), ["test", "validation"]) == "validation"


def test_folders_are_classes_only_if_a_question_is_given(tmp_path):
    assert "give the question as data.prompt" in refusal(tree(tmp_path, "2023/a.png", "2024/a.png"))


@pytest.mark.parametrize(
    "names",
    [
        ("a.png", "b.png"),
        ("scans/a.png",),
        ("train/a.png", "test/a.png"),
        ("train/a.png", "val/a.png", "new/a.png"),
        ("red/a.png", "blue/a.png", "b.png"),
        ("red/a.png", "blue/dark/a.png"),
        ("train/images/a.png", "train/masks/a.png"),
    ],
)
def test_other_folders_are_not_taken_for_classes(names, tmp_path):
    assert "holds no data file" in refusal(tree(tmp_path, *names), prompt="Which?")


def test_ground_truth_lies_beside_a_line_of_text(tmp_path):
    pairs = {"a.1.tif": "a.1.gt.txt", "b.bin.png": "b.gt.txt", "c.jfif": "c.txt"}
    tree(tmp_path, *pairs, *pairs.values())
    assert labels(tmp_path) == [(str(tmp_path / i), f"Text of {t}") for i, t in pairs.items()]
    assert "two .txt files" in refusal(tree(tmp_path, "a.1.txt"))


def test_a_pdf_is_passed_over_beside_its_image_or_without_a_caption(tmp_path):
    tree(tmp_path, "a.png", "a.txt")
    for name in ("a.pdf", "paper.pdf"):
        write(tmp_path / name, by_reportlab())
    assert labels(tmp_path) == [(str(tmp_path / "a.png"), "Text of a.txt")]
    assert "passed over 1 file (first: paper.pdf)" in load(tmp_path).summary()
    by_id = write(tmp_path / "a.jsonl", [{"image": "a", "text": "A"}])
    assert labels(by_id) == [(str(tmp_path / "a.png"), "A")]


def test_joined_shards_are_all_read_although_their_names_repeat(tmp_path):
    parts = []
    for caption in ("One", "Two"):
        with tarfile.open(tmp_path / "part", "w") as archive:
            archive.add(write(tmp_path / "0.png", PNG), "0.png")
            archive.add(write(tmp_path / "0.txt", caption), "0.txt")
        parts.append((tmp_path / "part").read_bytes())
    joined = write(tmp_path / "a.tar", b"".join(parts))
    assert [outline(row) for row in load(joined)] == [
        [("user", PNG, "Describe this image."), ("assistant", text)] for text in ("One", "Two")
    ]
    assert "passed over 3 files (first: 0.png)" in load(tmp_path).summary()
    assert "is damaged" in refusal(write(joined, parts[0] + parts[1][700:]))


@pytest.mark.parametrize("indent", [0, 2])
def test_rows_keyed_by_id_are_read_in_order(indent, folder):
    frame = pd.DataFrame(FLAT, index=["q9", 'é"2', "10", "1"])
    frame.to_json(folder / "a.json", orient="index", indent=indent, force_ascii=False)
    dataset = load(folder / "a.json")
    assert list(map(outline, dataset)) == facts(folder)
    assert [dataset.cells(row)["id"] for row in range(4)] == [*frame.index]


def test_a_key_may_be_the_name_of_the_image(folder):
    rows = {"img/dog.jpg": "A dog", FLAT[1]["image"]: {"question": "Q", "answer": "Pasta"}}
    found = labels(write(folder / "a.json", json.dumps(rows)))
    assert found == [
        (str(folder / name), text) for name, text in zip(rows, ["A dog", "Pasta"], strict=True)
    ]


def test_one_row_whose_cells_are_objects_is_still_one_row(folder):
    row = {"image": {"path": "img/dog.jpg"}, "answer": {"total": 1}}
    path = write(folder / "a.json", json.dumps(row))
    assert labels(path, prompt="Q") == [(str(folder / "img/dog.jpg"), '{"total": 1}')]
