"""A message names the real cause."""

import sys
from importlib.metadata import version
from pathlib import Path

import pytest
from peft import LoraConfig, get_peft_model

import tiletune
from tests.defaults.conftest import write_scans
from tests.support.oracle import load_transformers
from tests.support.receipts import read_lines
from tests.support.runs import run_command


def test_a_column_may_have_the_name_of_a_score(model, tmp_path):
    data = write_scans(
        tmp_path / "data", ["A"], question="?", json_valid="yes", fields="x", cut="Ideal"
    )
    [row] = tiletune.evaluate(model, data=data, max_new_tokens=1).predictions
    assert (row["row.json_valid"], row["row.fields"], row["row.cut"]) == ("yes", "x", "Ideal")


@pytest.mark.parametrize("answer", [{"total": 1.5, "shop": "A"}, [{"item": "tea"}], "Tea", 7])
def test_evals_predictions_read_as_the_data_that_they_came_from(model, tmp_path, answer):
    data = write_scans(tmp_path / "data", [answer] * 2, question="?")
    first = tiletune.evaluate(model, data=data, output_dir="out", max_new_tokens=1)
    again = tiletune.evaluate(model, data="out/predictions.jsonl", max_new_tokens=1)
    assert again.scores[0].loss == pytest.approx(first.scores[0].loss)
    assert again.predictions[0]["answers"] == first.predictions[0]["answers"]


def test_a_resume_with_another_prompt_names_that_key(train, tmp_path):
    data = write_scans(tmp_path / "bare", ["Red"])
    train("data.prompt=Colour?", data=data)
    with pytest.raises(tiletune.Error) as refused:
        train("data.prompt=Hue?", data=data)
    assert "different run: data.prompt was 'Colour?' and is now 'Hue?'. Restore" in str(
        refused.value
    )
    with pytest.raises(tiletune.Error, match=r"run: the dataset \(data.path\) has changed"):
        train("data.prompt=Colour?")


def test_a_csv_that_has_a_header_is_not_asked_for_one(train, scans):
    scans.with_name("rows.csv").write_text("file_name,transcription\n1.png,Blue\n")
    with pytest.raises(tiletune.Error, match=r"data.columns.answer=transcription") as refused:
        train(data="scans/rows.csv")
    assert "header" not in str(refused.value)


@pytest.mark.parametrize(
    ("words", "named"),
    [
        ("learning_rate=1e-4", "Did you mean optimizer.lr?"),
        (
            "--epochs 2 output_dir=out",
            "There is no flag --epochs. Did you mean train.epochs=VALUE?",
        ),
        ("--learning-rate=1e-4", "Did you mean optimizer.lr=VALUE?"),
    ],
)
def test_another_trainers_spelling_gets_ours(command, words, named):
    status, said = command("train", *words.split())
    assert status and named in said and "output_dir" not in said


def test_it_states_its_version(command):
    assert command("--version") == (0, f"tiletune {version('tiletune')}\n")


def test_cut_replies_are_blamed_on_the_limit_only_if_the_answers_pass_it(model, scans, command):
    words = ("eval", f"checkpoint.path={model}", f"data.path={scans}", "output_dir=out")
    for flags in ([], ["--max-new-tokens=9"]):
        said = command(*words, *flags)[1]
        assert "has not learned to stop" in said and "--max-new-tokens" not in said
    assert (
        "cut at --max-new-tokens, which their answers" in command(*words, "--max-new-tokens=2")[1]
    )


def test_an_adapter_with_added_tokens_is_said_to_have_them(model, command):
    theirs = load_transformers(model)[0]
    theirs.resize_token_embeddings(309, mean_resizing=False)
    settings = LoraConfig(
        r=2, target_modules=["q_proj"], modules_to_save=["embed_tokens", "lm_head"]
    )
    get_peft_model(theirs, settings).save_pretrained("adapter", save_embedding_layers=False)
    status, said = command("convert", "adapter", "out", "--to=hf")
    assert status == 1 and "trained with added tokens" in said and "own base" not in said


def test_the_api_takes_one_size_or_no_image_and_refuses_what_is_no_count(model, scans):
    [scores] = tiletune.evaluate(model, data=scans, tile_sizes=32, max_new_tokens=1).scores
    assert scores.tile_size == 32
    loaded = tiletune.load(model)
    with pytest.warns(UserWarning):
        assert loaded.generate("q", None, max_new_tokens=3) == loaded.generate(
            "q", max_new_tokens=3
        )
    for call in (
        lambda: loaded.generate("q", max_new_tokens=2.5),
        lambda: tiletune.predict(model, data=scans, max_new_tokens=2.5),
        lambda: tiletune.evaluate(model, data=scans, tile_sizes="32"),
    ):
        with pytest.raises(tiletune.Error, match="Use a whole number"):
            call()
    with pytest.raises(tiletune.Error, match="Give a prompt"):
        loaded.generate()


def test_rows_in_memory_start_at_the_working_folder_and_leave_no_temporary_name(train, tmp_path):
    held_out = write_scans(tmp_path / "held", ["Red"], seed=1, question="?")
    rows = [
        row | {"file_name": f"scans/{row['file_name']}"}
        for row in read_lines(Path("scans/metadata.jsonl"))
    ]
    for steps in (1, 2):
        train(f"train.steps={steps}", data=rows, validation=held_out)
    tiletune.evaluate("run", data=rows, output_dir="out", max_new_tokens=1)
    for name in (
        "run/run.json",
        "run/config.yaml",
        "run/README.md",
        "out/report.html",
        "out/scores.json",
    ):
        assert "tiletune-" not in Path(name).read_text(), name


def test_nf4_asks_the_hub_for_no_kernel(tmp_path):
    (tmp_path / "kernels.py").write_text("print('asked')")
    script = (
        "import bitsandbytes",
        "from checkpoint.quantization.nf4 import *; kernels(); print('loaded'); import kernels",
    )
    theirs, ours = (run_command([sys.executable, "-c", line]).stdout for line in script)
    if not theirs:
        pytest.skip("bitsandbytes asks only on CPUs with AVX-512 bf16")
    assert ours == "loaded\nasked\n"
