"""A run's record says what happened, and no command takes one model for another."""

import json
import os
import shutil
from html import unescape

import pytest
import torch
from safetensors.torch import save_file

from checkpoint.open import describe
from tests.recovery.test_resuming import run_and_listen
from tests.support.runs import chat, overrides, refusal, run_recipe, stored_tensors, write_dataset
from tiletune.cli import main
from tiletune.config.load import compose_config


def records(folder):
    names = ("run.json", "config.yaml", "README.md", "metrics.jsonl", "final/config.json")
    return [((folder / name).read_bytes(), (folder / name).stat().st_mtime_ns) for name in names]


@pytest.mark.parametrize("has_checkpoints", [True, False])
def test_a_finished_run_is_left_as_it_is(reference, ranks, tmp_path, has_checkpoints):
    output = shutil.copytree(reference.output, tmp_path / "out")
    if not has_checkpoints:
        shutil.rmtree(output / "checkpoints")
    before = records(output)
    for message in ranks(2).run(refusal, reference.command(output, "optimizer.lr=0.5")):
        assert "Already finished" in message and "optimizer.lr from 0.001 to 0.5" in message
    said, _ = ranks(2).run(run_and_listen, reference.command(output, "mesh.tp=2"))
    assert "Already finished" in said and "mesh.tp from 1 to 2" in said
    assert records(output) == before


@pytest.mark.parametrize("first_release", [False, True])
def test_each_change_on_a_resume_is_announced_and_recorded_with_its_step(
    reference, ranks, tmp_path, first_release
):
    output = shutil.copytree(reference.output, tmp_path / "out")
    if first_release:  # whose settings stand in config.yaml alone
        record = json.loads((output / "run.json").read_text())
        del record["settings"], record["changes"]
        record["format_version"] = 1
        (output / "run.json").write_text(json.dumps(record))
    [said] = ranks(1).run(run_and_listen, reference.command(output, "train.steps=7"))
    assert "After step 6, this launch changes train.steps from 6 to 7" in said
    rates = [json.loads(x)["lr"] for x in (output / "metrics.jsonl").read_text().splitlines()]
    assert f"The learning rate goes from {rates[5]:.3g} to {rates[6]:.3g}" in said
    for rate in (0.3, 0.2):  # the first of which is lost with its checkpoint
        shutil.rmtree(output / "checkpoints" / "step-8", ignore_errors=True)
        shutil.rmtree(output / "final")
        ranks(1).run(run_recipe, reference.command(output, "train.steps=8", f"optimizer.lr={rate}"))
    changes = json.loads((output / "run.json").read_text())["changes"]
    assert [tuple(change.values()) for change in changes] == [
        (6, "train.steps", 6, 7),
        (7, "train.steps", 7, 8),
        (7, "optimizer.lr", 0.001, 0.2),
    ]
    card = (output / "README.md").read_text()
    assert "step 7 | train.steps from 7 to 8; optimizer.lr from 0.001 to 0.2 |" in card


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensor(folder, key, edit):
    tensors = {name: tensor.clone() for name, tensor in stored_tensors(folder).items()}
    edit(tensors[key])
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def test_other_pixels_tokens_or_special_rows_make_another_run(reference, ranks, tmp_path):
    output = reference.as_of(4, tmp_path / "out")
    added = json.loads((reference.model / "tokenizer.json").read_text())["added_tokens"]
    [row] = (token["id"] for token in added if token["content"] == "<|eot_id|>")
    images = describe(str(reference.model)).assets.image_settings() | {"image_mean": [0, 0, 0]}
    edits = {
        "image_mean was": lambda model: (model / "processor_config.json").write_text(
            json.dumps({"image_processor": images})
        ),
        "tokenizer has changed": lambda model: edit_json(
            model / "tokenizer.json", normalizer={"type": "Lowercase"}
        ),
        "special-token rows has changed": lambda model: edit_tensor(
            model, "language_model.model.embed_tokens.weight", lambda table: table[row].zero_()
        ),
    }
    for named, edit in edits.items():
        model = shutil.copytree(reference.model, tmp_path / named)
        edit(model)
        [message] = ranks(1).run(refusal, reference.command(output, f"checkpoint.path={model}"))
        assert named in message and ";" not in message


def test_a_models_folder_takes_no_run_and_one_that_has_is_ambiguous(
    reference, ranks, tmp_path, capsys
):
    model = shutil.copytree(reference.model, tmp_path / "model")
    in_place = reference.command(model, f"checkpoint.path={model}")
    assert "holds a model" in ranks(1).run(refusal, in_place)[0]
    assert sorted(os.listdir(model)) == sorted(os.listdir(reference.model))

    shutil.copytree(reference.output, model, dirs_exist_ok=True)  # as the first release allowed
    for command in (["eval", *in_place], ["convert", str(model), "--inspect"]):
        with pytest.raises(SystemExit, match="1"):
            main(command)
        assert f"Give {model / 'final'}" in capsys.readouterr().err
    ranks(1).run(run_recipe, [*in_place, "train.steps=7"])


def test_an_export_that_overflows_float16_is_refused_and_saved(ranks, shallow, tmp_path):
    rate = ("optimizer.lr=1e5", "optimizer.warmup=0", "train.steps=1", "checkpoint.every=0")
    pairs = overrides(
        shallow(dtype=torch.float16), write_dataset(tmp_path), tmp_path / "run", *rate
    )
    for message in ranks(2).run(refusal, pairs):
        assert "too large for float16" in message and "saved up to step 1" in message
    main(["convert", str(tmp_path / "run"), str(tmp_path / "wide"), "--to=hf", "--dtype=bfloat16"])
    assert all(tensor.isfinite().all() for tensor in stored_tensors(tmp_path / "wide").values())


def test_odd_names_stay_text_in_the_terminal_the_card_and_the_config(ranks, shallow, tmp_path):
    model = shutil.copytree(shallow(), tmp_path / "a|b <b>*c*\x1b[2J")
    output = tmp_path / os.fsdecode("été".encode("latin-1"))
    data = write_dataset(tmp_path).rename(tmp_path / f"{model.name}.jsonl")
    pairs = overrides(model, data, output, "train.steps=1", "lora.rank=2")
    [said] = ranks(1).run(run_and_listen, pairs)
    assert "\x1b" not in said and r"*c*\x1b[2J" in said
    card = (output / "README.md").read_text()
    [row] = (line for line in card.splitlines() if line.startswith("| data"))
    assert row.count("|") == 3 and not set("<*\x1b") & set(card)
    assert r"a|b <b>*c*\x1b[2J" in unescape(row)
    assert compose_config([], str(output / "config.yaml")) == compose_config(pairs)
    main(["convert", str(output / "adapter"), "--verify"])


def test_an_images_name_cannot_drive_the_terminal(shallow, tmp_path, capsys):
    data = tmp_path / "train.jsonl"
    data.write_text(json.dumps(chat("<image>?", "No.", images=["\x1b]0;owned\x07.png"])))
    with pytest.raises(SystemExit, match="1"):
        main(["eval", *overrides(shallow(), data, tmp_path)])
    said = capsys.readouterr().err
    assert "owned" in said and not set("\x1b\x07") & set(said)
