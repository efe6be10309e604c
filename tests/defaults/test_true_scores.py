"""A score is of held-out images and of all the rows that it claims, by one rule."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image

import tiletune
from tests.defaults.conftest import EVERYTHING, write_scans
from tests.support.receipts import read_lines, write_rows
from tests.support.runs import stored_tensors
from tiletune.inference.evaluate.report import marked
from tiletune.inference.metrics import exact_match


@pytest.fixture
def splits(tmp_path):
    for seed, (name, rows) in enumerate({"train": 4, "val": 3, "test": 2}.items()):
        write_scans(tmp_path / "splits" / name, [name] * rows, seed, question="?")
    return tmp_path / "splits"


def test_a_folder_with_splits_gives_each_command_its_own(train, splits, command):
    run = train("validation.path=splits", data=splits)
    assert (run.metrics[0]["samples"], run.metrics[0]["val_samples"]) == (4, 3)
    keys = ("checkpoint.path=run", "data.path=splits", "--max-new-tokens=1")
    for name in ("eval", "predict"):
        said = command(name, *keys, f"output_dir={name}")[1]
        assert [row["answer"] for row in read_lines(Path(name, "predictions.jsonl"))] == [
            "test"
        ] * 2
        assert "run/final" in said and "splits, split test: 2 rows from test/metadata.jsonl" in said
        assert "trained on" not in said
    shutil.rmtree(splits / "test")
    assert tiletune.evaluate("run", data=splits, max_new_tokens=1).scores[0].samples == 3


def test_validation_split_alone_is_a_split_of_the_data(train, splits):
    assert train("validation.split=test", data=splits).metrics[0]["val_samples"] == 2


def test_eval_says_how_many_of_its_rows_the_run_trained_on(train, splits, command):
    train(data=splits)
    shutil.copy("splits/train/2.png", "splits/test/0.png")
    keys = (
        "eval",
        "checkpoint.path=run",
        "data.path=splits",
        "output_dir=eval",
        "--max-new-tokens=1",
    )
    assert "the run trained on 1 of these 2 samples" in command(*keys)[1]
    assert "the run trained on 4 of these 4 samples" in command(*keys, "data.split=train")[1]
    assert json.loads(Path("eval/scores.json").read_text())[0]["trained_on"] == 4
    assert "the run trained on 4" in Path("eval/report.html").read_text()


def test_a_held_out_fraction_takes_whole_images(train, tmp_path):
    data = write_scans(tmp_path / "five", "ABCDEFGHIJ", questions=5, question="?")
    run = train("validation.fraction=0.2", data=data)
    assert run.metrics[-1]["val_samples"] == 10
    assert tiletune.evaluate("run", data=data, max_new_tokens=1).scores[0].trained_on == 40


def test_validation_rows_whose_image_is_trained_on_are_left_out_and_counted(train, scans, tmp_path):
    held_out = write_scans(tmp_path / "held", ["A", "B", "C"], seed=1, question="?")
    clean = write_rows(held_out.with_name("clean.jsonl"), read_lines(held_out)[1:])
    shutil.copy("scans/3.png", "held/0.png")
    run = train(validation=held_out)
    [scores] = tiletune.evaluate("run", data=clean, max_new_tokens=1).scores
    assert run.metrics[-1]["val_loss"] == pytest.approx(scores.loss, abs=1e-5)
    card = (run.final / "README.md").read_text()
    assert "2 samples, without 1 more whose images are trained on" in card
    with pytest.raises(tiletune.Error, match="none is left to validate on"):
        train(validation=scans, output_dir="other")


def test_long_answers_are_scored_and_predicted_whole(train, tmp_path):
    long = "".join(chr(0x4E00 + 67 * index) for index in range(95))  # 285 tokens
    data = write_scans(tmp_path / "long", [long], question="?")
    keys = (EVERYTHING, "optimizer.lr=1e-2", "train.steps=150", "validation.every=150")
    run = train(
        *keys, "validation.metric=exact_match", "validation.by=row", data=data, validation=data
    )
    assert run.metrics[-1]["val_exact_match"] == 1
    assert tiletune.evaluate(run.final, data=data).scores[0].exact_match == 1
    [row] = tiletune.predict(run.final, data=data)
    assert (row["prediction"].strip(), row["cut"]) == (long, False)


def test_a_row_that_does_not_fit_stops_the_run_or_counts_as_wrong(train, tmp_path, command):
    data = write_scans(tmp_path / "same", ["A"] * 2, question="?")
    fits, other = read_lines(data)
    held_out = write_rows(data.with_name("held.jsonl"), [fits, other | {"question": "?" * 90}])
    keys = (EVERYTHING, "optimizer.lr=2e-2", "train.steps=12", "data.max_tokens=60")
    keys += ("validation.metric=exact_match", "validation.by=row")
    with pytest.raises(tiletune.Error, match=r"held.jsonl:2: .* within data.max_tokens=60"):
        train(*keys, data=data, validation=held_out)
    run = train(*keys, "data.overlong=drop", data=data, validation=held_out)
    assert (run.metrics[-1]["val_exact_match"], run.metrics[-1]["val_samples"]) == (0.5, 1)
    assert "| the validation loss covers | 1 sample |" in (run.final / "README.md").read_text()
    keys = ("checkpoint.path=run", f"data.path={held_out}", "data.max_tokens=60", "output_dir=eval")
    said = command("eval", *keys)[1]
    assert "50.0%" in said and "1 of the prompts do not fit, and count as wrong" in said


def test_eval_with_a_runs_config_scores_the_run_and_not_into_it(train, model, scans, command):
    run = train("lora.rank=2", "lora.alpha=64", "optimizer.lr=1e-2")
    words = ("eval", "--config=run/config.yaml", "--max-new-tokens=1")
    assert command(*words) == (
        1,
        "error: output_dir is required. Add output_dir=... to the command.\n",
    )
    assert command(*words, "output_dir=eval")[0] == 0
    [expected] = tiletune.evaluate(run.final, data=scans, max_new_tokens=1).scores
    assert json.loads(Path("eval/scores.json").read_text())[0]["loss"] == pytest.approx(
        expected.loss
    )
    status, said = command(*words, f"checkpoint.path={model}", "output_dir=run")
    assert status == 1 and "checkpoint.path is not its model" in said
    assert not Path("run/scores.json").exists()


def test_idefics3_shrinks_by_cropping_in_every_command(model, train, scans, command):
    key = "model.vision_model.embeddings.position_embedding.weight"
    corner = stored_tensors(model)[key].unflatten(0, (4, 4))[:2, :2].flatten(0, 1)
    command("convert", model, "small", "--to=hf", "--tile-size=8")
    for folder in ("small", train("model.tile_size=8", "train.steps=0").final):
        assert torch.equal(stored_tensors(folder)[key], corner)
    sizes = tiletune.evaluate(model, data=scans, tile_sizes=[8, 16, 24], max_new_tokens=1).scores
    assert [entry.settings["model.resize"] for entry in sizes] == ["crop", None, "wrap"]
    [cropped] = tiletune.evaluate("small", data=scans, max_new_tokens=1).scores
    assert sizes[0].loss == pytest.approx(cropped.loss)


SAME = [
    *((" Yes.", "yes"), ("à midi , mon", "à midi, mon"), ("The dog!", "dog"), ("two", "2")),
    *(("T-shirt", "t shirt"), ("don't", "dont"), ('"Paris"', "paris"), ("[1,2]", "[1, 2]")),
    *(("12.50.", "12.50"), ("東京。", "東 京"), ("$ 5", "$5"), ("?", " ?")),
    ("x = A + 1.", "x=a+1"),
]
DIFFERENT = [
    *(("12.50", "1250"), ("12.50", "12,50"), ("-5", "5"), (".5", "5"), ("A", ""), ("A+", "A-")),
    *(
        ("Vitamin A", "Vitamin"),
        ("A, C", "C"),
        ("3/4", "3 4"),
        ("5%", "5"),
        ("?", "!"),
        ("1 2", "12"),
    ),
    *((r"\frac{a}{b}+c", r"\frac{a}{b+c}"), ("(a+b)*c", "a+b*c"), ("a != b", "a = b")),
    *(("(500)", "500"), ("5'", '5"'), ("j.smith@a.com", "j-smith@a.com"), ("a.png", "a png")),
]


@pytest.mark.parametrize(("reply", "answer"), SAME + DIFFERENT)
def test_exact_match_ignores_style_and_the_report_marks_every_difference(reply, answer):
    is_same = (reply, answer) in SAME
    assert exact_match(reply, [answer]) == exact_match(answer, [reply]) == is_same
    pieces = marked(answer, reply)
    assert tuple(map("".join, pieces)) == (answer.strip(), reply.strip())
    assert any(own[1::2] for own in pieces) == (answer.strip() != reply.strip())


def test_compare_shows_the_accuracy_of_preference_runs(train, command):
    def pairs(colour):
        image = Image.new("RGB", (9, 9), colour)
        return [{"image": image, "prompt": "?", "chosen": "Yes", "rejected": "No"}]

    keys = ("train.objective=dpo", "validation.metric=accuracy", EVERYTHING, "optimizer.lr=1e-3")
    train(*keys, data=pairs("red"), validation=pairs("blue"))
    said = command("compare", "run")[1]
    assert "preference accuracy" in said and "100.0%" in said and "validation.metric" not in said


def test_a_name_that_may_be_no_split_is_refused(model, scans, command):
    for name in ("xray", "blood_test"):
        shutil.copy(scans, scans.with_name(f"{name}.jsonl"))
    scans.unlink()
    keys = (f"checkpoint.path={model}", f"data.path={scans.parent}", "output_dir=out")
    status, said = command("predict", *keys, "--max-new-tokens=1")
    assert status and "blood_test.jsonl beside xray.jsonl" in said
    assert "4 rows" in command("predict", *keys, "data.split=test", "--max-new-tokens=1")[1]


def test_a_runs_untrained_base_is_not_the_runs_model(train, scans, command):
    run = train("lora.rank=2", "model.tile_size=8")
    keys = (f"checkpoint.path={run.final.with_name('base')}", f"data.path={scans}")
    assert command("eval", *keys, "output_dir=run", "--max-new-tokens=1")[0]
    status, said = command("eval", *keys, "output_dir=out", "--max-new-tokens=1")
    assert not status and "trained on" not in said
