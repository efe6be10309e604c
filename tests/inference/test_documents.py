"""PDFs, TIFFs and tar files in each command, against transformers on the pages as images."""

import base64
import io
import json
import re
import tarfile
from functools import partial
from pathlib import Path

import pypdfium2
import pytest
from PIL import Image

import tiletune
from tests.data.rows import load, write
from tests.support.documents import (
    COLOURS,
    by_pillow,
    by_reportlab,
    colour_of,
    encoded,
    pictures,
)
from tests.support.oracle import load_transformers
from tests.support.receipts import QUESTION, asking, their_reply, write_rows
from tests.support.runs import chat, metrics, overrides, run_recipe
from tiletune.cli import main
from tiletune.data.files import pdf_file
from tiletune.data.files.image_file import decode

NEW_TOKENS = 4
PNG = encoded(pictures()[0], "PNG")


@pytest.fixture(scope="module")
def model(idefics3):
    return idefics3("smolvlm")


@pytest.fixture(scope="module")
def reply(model):
    answer = partial(their_reply, load_transformers(model), new_tokens=NEW_TOKENS)
    return lambda images: answer(asking(QUESTION, len(images)), images)


@pytest.fixture
def predict(model, tmp_path):
    def run(data, *keys):
        given = {"data": data, "output_dir": tmp_path / "out"}
        keys = f"data.prompt={QUESTION}", "data.workers=0", *keys
        return tiletune.predict(model, given, *keys, max_new_tokens=NEW_TOKENS)

    return run


def test_each_page_of_a_folder_is_a_row_and_other_files_are_counted(
    predict, reply, tmp_path, capsys
):
    files = {"a.pdf": by_reportlab(), "b.tif": by_pillow("TIFF", COLOURS[:2]), "c": PNG}
    files |= {"d.001": by_reportlab(COLOURS[2:]), "e.jfif": PNG, "f.docx": "?", "g": "Notes"}
    for name, content in files.items():
        write(tmp_path / "scans" / name, content)
    lines = predict(tmp_path / "scans")
    names = [*(f"a.pdf#page={n}" for n in (1, 2, 3)), "b.tif#page=1", "b.tif#page=2"]
    names += ["c", "d.001#page=1", "e.jfif"]
    assert [line["file_name"] for line in lines] == names
    assert [line["images"] for line in lines] == [[str(tmp_path / "scans" / n)] for n in names]
    assert [line.get("page") for line in lines] == [1, 2, 3, 1, 2, None, 1, None]
    replies = [reply([picture]) for picture in pictures()]
    assert len(set(replies)) > 1
    assert [line["prediction"] for line in lines] == [replies[n] for n in (0, 1, 2, 0, 1, 0, 2, 0)]
    assert "passed over 2 files (first: f.docx)" in " ".join(capsys.readouterr().out.split())

    path = tmp_path / "out" / "predictions.jsonl"
    path.write_bytes(b"".join(path.read_bytes().splitlines(keepends=True)[:2]))
    assert [line["row"] for line in predict(tmp_path / "scans")] == [line["row"] for line in lines]
    with pytest.raises(tiletune.Error, match=r"data\.pdf_dpi was None and is now 50"):
        predict(tmp_path / "scans", "data.pdf_dpi=50")


def test_a_long_pdfs_first_line_waits_for_few_pages(predict, reply, tmp_path, monkeypatch):
    output, render, lines_so_far = tmp_path / "out" / "predictions.jsonl", pdf_file.render, []

    def counted(*arguments):
        lines_so_far.append(output.read_bytes().count(b"\n"))
        return render(*arguments)

    monkeypatch.setattr(pdf_file, "render", counted)
    lines = predict(write(tmp_path / "a.pdf", by_reportlab(COLOURS * 14)))
    assert [line["prediction"] for line in lines] == [reply([p]) for p in pictures()] * 14
    assert len(lines_so_far) == 42 and lines_so_far.count(0) <= 10


def test_a_broken_pdf_is_one_bad_row(predict, tmp_path):
    write(tmp_path / "scans/a.pdf", by_reportlab()[:900])
    write(tmp_path / "scans/b.pdf", by_reportlab())
    with pytest.raises(tiletune.Error, match=r"1 of 4 rows .*\n.*a\.pdf is a PDF that is damaged"):
        predict(tmp_path / "scans")
    assert len(predict(tmp_path / "scans", "data.bad_rows=skip")) == 3


def test_a_tar_of_images_alone_gives_a_row_for_each(predict, reply, tmp_path, capsys):
    files = {"s.1.png": PNG, "s.2.png": PNG, "notes.txt": "?", "t.pdf": by_reportlab(), "u": PNG}
    with tarfile.open(tmp_path / "a.tar.gz", "w:gz") as archive:
        for name, content in files.items():
            archive.add(write(tmp_path / name, content), name)
    joined = write(tmp_path / "b.tar.gz", (tmp_path / "a.tar.gz").read_bytes() * 2)
    lines = predict(joined)
    names = ["s.1.png", "s.2.png", *(f"t.pdf#page={n}" for n in (1, 2, 3)), "u"]
    assert [line["file_name"] for line in lines] == names * 2
    assert "row.images" not in lines[0]
    assert lines[3]["prediction"] == reply(pictures()[1:2])
    saved, page = lines[3]["images"][0].split("#")
    assert (Path(saved).read_bytes(), page) == (files["t.pdf"], "page=2")
    assert "passed over 2 files" in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize("data", ["a.pdf", "a.tar", "a.jsonl"])
def test_predictions_on_pages_can_be_trained_on(data, predict, tmp_path):
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        archive.add(write(tmp_path / "a.pdf", by_reportlab()), "a.pdf")
    write_rows(tmp_path / "a.jsonl", [{"images": ["a.pdf"]}])
    lines = [line | {"cut": False, "prediction": "A"} for line in predict(tmp_path / data)]
    rows = load(write_rows(tmp_path / "out" / "checked.jsonl", lines))
    assert [colour_of(decode(page)) for row in rows for page in row.images] == COLOURS


def test_no_column_of_a_row_is_overwritten(predict, tmp_path):
    write(tmp_path / "a.png", PNG)
    rows = [
        {"images": ["a.png"], "question": "Which?", "options": ["x", "y"], "cut": 1},
        {"image": "a.png", "prediction": "New", "row.prediction": "Old", "row": 7},
        chat("Q", "Said") | {"answer": "Own"},
    ]
    lines = predict(write_rows(tmp_path / "a.jsonl", rows))
    assert [{k: v for k, v in line.items() if k.startswith("row.")} for line in lines] == [
        {"row.images": ["a.png"], "row.question": "Which?", "row.cut": 1},
        {"row.row.prediction": "New", "row.prediction": "Old", "row.row": 7},
        {"row.answer": "Own"},
    ]


def test_generate_shows_all_pages_or_one(model, reply, tmp_path, capsys):
    path = write(tmp_path / "a.pdf", by_reportlab())
    loaded = partial(tiletune.load(model).generate, QUESTION, max_new_tokens=NEW_TOKENS)
    with pytest.warns(UserWarning, match="was cut"):
        assert loaded(path) == reply(pictures())
    with pytest.raises(tiletune.Error, match="has 3 pages"):
        loaded(f"{path}#page=4")
    flags = f"--prompt={QUESTION}", f"--image={path}#page=2", f"--max-new-tokens={NEW_TOKENS}"
    main(["generate", f"checkpoint.path={model}", *flags])
    assert capsys.readouterr().out == reply(pictures()[1:2]) + "\n"


def test_eval_reports_each_page_and_matches_replies_by_it(model, predict, tmp_path):
    write(tmp_path / "a.pdf", by_reportlab())
    rows = [{"images": [f"a.pdf#page={n}"], "question": "?", "answer": "A"} for n in (2, 3)]
    data = write_rows(tmp_path / "a.jsonl", rows)
    tiletune.evaluate(model, data=data, output_dir=tmp_path / "eval", max_new_tokens=1)
    page = (tmp_path / "eval" / "report.html").read_text()
    drawn = map(base64.b64decode, re.findall(r"data:image/jpeg;base64,([\w+/=]+)", page))
    colours = [colour_of(Image.open(io.BytesIO(content))) for content in drawn]
    assert sorted(colours) == sorted(COLOURS[1:] * 2)  # as it is, and as tiles
    lines = [{"images": line["images"], "prediction": "A"} for line in predict(data)]
    assert tiletune.evaluate(data=data, predictions=lines).scores[0].exact_match == 1
    with pytest.raises(tiletune.Error, match="its images are not those of"):
        tiletune.evaluate(data=data, predictions=lines[::-1])
    whole = write_rows(tmp_path / "b.jsonl", [rows[0] | {"images": ["a.pdf"]}])
    named = [{"images": ["a.pdf"], "prediction": "A"}]
    assert tiletune.evaluate(data=whole, predictions=named).scores[0].exact_match == 1


def test_training_on_a_pdf_is_training_on_its_rendered_pages(ranks, shallow, tmp_path):
    document = pypdfium2.PdfDocument(write(tmp_path / "a.pdf", by_reportlab()))
    for number, page in enumerate(document, start=1):
        page.render(scale=0.125).to_pil().save(tmp_path / f"{number}.png")
    datasets = {
        "pdf": [["a.pdf"], ["a.pdf#page=2"], ["a.pdf#page=3"]],
        "png": [["1.png", "2.png", "3.png"], ["2.png"], ["3.png"]],
    }
    for name, images in datasets.items():
        data = write_rows(tmp_path / f"{name}.jsonl", [chat("Q", "A", images=i) for i in images])
        keys = "data.pdf_dpi=9", "train.steps=2", "data.group_by_image=true"
        ranks(2).run(run_recipe, overrides(shallow(), data, tmp_path / name, *keys))
    assert metrics(tmp_path / "pdf", "loss") == metrics(tmp_path / "png", "loss")
    assert json.loads((tmp_path / "pdf" / "run.json").read_text())["identity"]["data.pdf_dpi"] == 9
