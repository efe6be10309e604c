"""data.image_fit: the squares themselves, and that every command and export keeps a run's."""

import re

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image, ImageDraw

import tiletune
from tests.support.oracle import load_transformers
from tests.support.receipts import asking, their_reply, write_rows
from tests.support.runs import overrides, refusal, run_recipe
from tests.support.tiny import PHOTOS
from tiletune.cli import main
from tiletune.data.fit_choice import FITS
from tiletune.data.image_fit import fitted, fitted_size


def words(lengths, height=20):
    """A line of striped blocks on white, each word in a shade of its own."""
    line = Image.new("RGB", (sum(lengths) + 12 * len(lengths), height), "white")
    left = 6
    for shade, length in enumerate(lengths):
        ImageDraw.Draw(line).rectangle((left, 7, left + length - 1, 12), (shade, 0, 0))
        left += length + 12
    return line


@pytest.mark.parametrize("is_tall", [False, True])
def test_a_fold_keeps_every_word_whole_unscaled_and_in_reading_order(is_tall):
    lengths = [30, 14, 41, 22, 35, 9, 28, 44, 17, 33, 25, 12]
    line, turn = words(lengths), Image.Transpose.TRANSPOSE
    square = tiletune.fit_image(line.transpose(turn) if is_tall else line, "fold")
    pixels = np.asarray(square.transpose(turn) if is_tall else square)
    assert square.width == square.height < line.width / 3
    starts = []
    for shade, length in enumerate(lengths):
        rows, columns = np.nonzero((pixels == (shade, 0, 0)).all(-1))
        assert (len(rows), np.ptp(rows) + 1, np.ptp(columns) + 1) == (6 * length, 6, length)
        starts.append((rows.min(), columns.min()))
    assert starts == sorted(starts)


@settings(max_examples=60, deadline=None)
@given(st.integers(1, 700), st.integers(1, 60), st.booleans(), st.sampled_from(FITS))
@example(60_000, 1, False, "fold")
@example(90_000, 9, True, "fold")
@example(9000, 3, False, "pad")
def test_the_header_gives_the_squares_size_and_no_pixel_is_lost(long, short, is_tall, fit):
    size = (short, long) if is_tall else (long, short)
    values = np.random.RandomState(0).randint(0, 256, (*size[::-1], 3), np.uint8)
    square = fitted(Image.fromarray(values), fit)
    assert square.size == fitted_size(size, fit)
    assert square.width <= 4096
    if fit in ("fold", "pad") and long < 4096:
        before, after = (np.bincount(np.ravel(x), minlength=256) for x in (values, square))
        assert (after >= before).all()


@pytest.fixture(scope="module")
def lines(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lines")
    for index in range(3):
        Image.open(PHOTOS[index % 2]).resize((96 + 10 * index, 8)).save(folder / f"{index}.png")
    rows = [{"image": f"{n}.png", "question": "Read.", "answer": "abc"} for n in range(3)]
    return write_rows(folder / "train.jsonl", rows)


@pytest.mark.parametrize(
    "family, fit",
    [("idefics3", "fold"), ("idefics3", "pad"), ("llava", "fold"), ("mllama", "crop")],
)
def test_every_export_applies_its_fit_and_the_cards_call_gives_transformers_the_same(
    idefics3, llava, shallow, lines, tmp_path, family, fit
):
    base = {"idefics3": lambda: idefics3("smolvlm"), "llava": llava, "mllama": shallow}[family]()
    run, keys = tmp_path / "run", ("train.steps=2", "lora.rank=2", "checkpoint.every=1")
    run_recipe(overrides(base, lines, run, *keys, f"data.image_fit={fit}"))
    call = f'tiletune.fit_image(image, "{fit}")'
    assert call in (run / "final" / "README.md").read_text()
    image = tiletune.fit_image(lines.with_name("0.png"), fit)
    expected = their_reply(load_transformers(run / "final"), asking("Read."), [image], 8)
    main(["convert", str(run / "adapter"), str(tmp_path / "dcp"), "--to=dcp"])
    confidences = []
    for model in (run / "final", run / "adapter", run / "checkpoints/step-2", tmp_path / "dcp"):
        first, *_ = tiletune.predict(model, data=lines, max_new_tokens=8)
        assert first["prediction"] == expected
        confidences.append(first["confidence"])
    assert confidences == pytest.approx(confidences[:1] * 4, rel=1e-3, abs=0)
    other, *_ = tiletune.predict(run, "data.image_fit=stretch", data=lines, max_new_tokens=8)
    assert other["confidence"] != pytest.approx(confidences[0], rel=1e-3, abs=0)
    longer = overrides(base, lines, run, *keys, "train.steps=3", "data.image_fit=stretch")
    assert "data.image_fit was" in refusal(longer)


def test_a_run_that_would_stretch_its_images_is_refused_until_the_user_chooses(
    idefics3, lines, tmp_path, capsys
):
    keys = overrides(idefics3("smolvlm"), lines, tmp_path, "model.max_tiles=1", "train.steps=1")
    assert re.search(r"median 13\.2 times.*data\.image_fit=fold is recommended", refusal(keys))
    main(["check-data", *keys[:2], "model.max_tiles=1", f"--picture={tmp_path}.png"])
    report = " ".join(capsys.readouterr().out.split())
    # A tile is 16 px. The median image is 106 x 8, and folds into 4 strips in a 34 px square.
    assert "stretch (this run) 13.2x (14.5x) 0% (0%) 15% (14%)" in report
    assert "crop 1.0x (1.0x) 92% (93%) 100% (100%)" in report
    assert "fold 1.0x (1.0x) 0% (0%) 47% (43%)" in report
    assert "training would be refused" in report
    run_recipe([*keys, "data.image_fit=stretch"])
    assert "fit_image" not in (tmp_path / "final" / "README.md").read_text()


@pytest.mark.parametrize("image, fit", [(PHOTOS[0], "squash"), ("missing.png", "pad"), (3, "pad")])
def test_fit_image_refuses_what_it_cannot_use(image, fit):
    with pytest.raises(tiletune.Error):
        tiletune.fit_image(image, fit)
