"""Nothing trains or answers on something other than what the user gave."""

import json
import math
import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from PIL import Image
from safetensors.torch import save_file
from transformers import AutoProcessor

import tiletune
from benchmarks.llama_server import free_port
from tests.defaults.conftest import EVERYTHING, write_scans
from tests.support.comparing import check_samples
from tests.support.receipts import read_lines, write_rows
from tests.support.runs import IMAGE, chat, metrics, overrides, stored_tensors, text
from tiletune.config.load import compose_config
from tiletune.inference.decoding import DecodeBatch


def test_an_answer_that_does_not_fit_is_a_bad_row_wherever_it_lies(train, tmp_path):
    rows = [chat("Q", "A")] * 4001
    rows[1] = chat("Q", "A" * 400)  # not among those that are sampled
    data = write_rows(tmp_path / "rows.jsonl", rows)
    with pytest.raises(tiletune.Error, match=r"rows.jsonl:2: its first answer does not end within"):
        train(EVERYTHING, "data.max_tokens=150", data=data)
    assert not Path("run/metrics.jsonl").exists()


def test_a_template_that_never_stops_is_refused(model, train, command, scans):
    Path("own.jinja").write_text(
        (model / "chat_template.jinja").read_text().replace("<end_of_utterance>", "")
    )
    with pytest.raises(tiletune.Error, match="ends an answer with no stop token"):
        train("data.chat_template=own.jinja")
    keys = (f"checkpoint.path={model}", f"data.path={scans}", "data.chat_template=own.jinja")
    assert command("check-data", *keys)[0] == 1


@pytest.fixture
def receipts(tmp_path):
    """Two that differ only at their tops."""
    for colour in ("red", "blue"):
        image = Image.new("RGB", (20, 80), "white")
        image.paste(colour, (0, 0, 20, 10))
        image.save(tmp_path / f"{colour}.png")
    rows = [chat([IMAGE, text("?")], "Red.", images=[f"{c}.png"]) for c in ("red", "blue")]
    return write_rows(tmp_path / "receipts.jsonl", rows)


def test_llava_trains_on_whole_images_and_its_exports_pad_too(llava, train, receipts, command):
    run = train("lora.rank=2", checkpoint=llava(), data=receipts)
    command("convert", run.adapter, "merged", "--to=hf")
    for folder in (run.final, Path("merged")):
        processor = AutoProcessor.from_pretrained(folder)
        check_samples(folder, receipts, processor)
        red, blue = processor.image_processor(["red.png", "blue.png"])["pixel_values"]
        assert (red != blue).any()
    assert "| image fit | pad |" in (run.final / "README.md").read_text()
    with pytest.raises(tiletune.Error, match=r"data.image_fit was pad"):
        train("lora.rank=2", "data.image_fit=crop", checkpoint=llava(), data=receipts)


def test_a_crop_is_named_by_every_command(llava, receipts, command):
    keys = (f"checkpoint.path={llava()}", f"data.path={receipts}")
    assert "pad (this run)" in command("check-data", *keys)[1]
    said = command("check-data", *keys, "data.image_fit=crop")[1]
    assert "crop (this run) 1.0x (1.0x) 75% (75%)" in " ".join(said.split())
    for name in ("eval", "predict"):
        words = (name, *keys, "--max-new-tokens=1")
        assert "middle square" in command(*words, f"output_dir={name}")[1]
        assert (
            "middle square" not in command(*words, f"output_dir={name}2", "data.image_fit=pad")[1]
        )
    words = ("generate", keys[0], "--prompt=?", "--image=red.png", "--max-new-tokens=1")
    assert "middle square" in command(*words)[1]


@pytest.mark.parametrize(
    ("keys", "rate"),
    [
        ("", 2e-5),
        ("lora.rank=8", 1e-4),
        ("lora.adapter=x", 1e-4),
        ("train.objective=dpo", 1e-6),
        ("train.objective=dpo lora.rank=8", 1e-5),
        ("lora.rank=8 optimizer.lr=2e-5", 2e-5),
    ],
)
def test_the_default_rate_follows_the_method(keys, rate):
    optimizer = compose_config([*keys.split(), "optimizer.table_lr=${optimizer.lr}"]).optimizer
    assert optimizer.lr == optimizer.table_lr == rate


def test_dpo_from_an_adapter_with_dropout_starts_at_its_reference(train):
    start = train("lora.rank=2", EVERYTHING, "optimizer.lr=5e-2", "train.steps=3").adapter
    keys = (f"lora.adapter={start}", "lora.dropout=0.5", "train.objective=dpo", EVERYTHING)
    pairs = [{"prompt": "Colour?", "chosen": "Red", "rejected": "Blue"}]
    run = train(*keys, data=pairs, output_dir="dpo")
    assert run.metrics[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)
    assert "no dropout" in (run.final / "README.md").read_text()


@pytest.fixture
def overflowing(model, tmp_path):
    folder, tensors = shutil.copytree(model, tmp_path / "large"), stored_tensors(model)
    for name in ("up_proj", "down_proj"):
        tensors[f"model.text_model.layers.0.mlp.{name}.weight"] *= 3000
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.parametrize("name", ["predict", "eval", "generate"])
def test_an_overflow_is_an_error_and_no_reply(overflowing, scans, command, name):
    words = [name, f"checkpoint.path={overflowing}", f"data.path={scans}", "output_dir=out"]
    words += ["--max-new-tokens=2", "data.prompt=?"]
    status, said = command(*words, "train.precision=fp16")
    assert status == 1 and "not finite" in said and "train.precision" in said
    assert not Path("out/scores.json").exists()
    assert command(*words)[0] == 0


def test_a_run_that_changed_no_weight_exports_nothing(overflowing, train):
    for _ in range(2):
        with pytest.raises(tiletune.Error, match="None of the run's 2 steps changed a weight"):
            train("train.precision=fp16", "train.steps=2", checkpoint=overflowing)
    assert not Path("run/final").exists()


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_the_api_trains_in_any_mode_and_restores_the_callers_state(train, context):
    expected = stored_tensors(train(output_dir="plain").final)
    torch.manual_seed(7)
    state = torch.get_rng_state()
    with context():
        run = train("train.deterministic=true")
        assert not torch.is_grad_enabled()
    torch.testing.assert_close(stored_tensors(run.final), expected)
    assert torch.equal(torch.get_rng_state(), state)
    assert not torch.are_deterministic_algorithms_enabled()


def counting_prompts():
    return patch.object(DecodeBatch, "prefill", autospec=True, side_effect=DecodeBatch.prefill)


def test_a_cut_reply_is_marked_redone_alone_and_not_trained_on(train, tmp_path, command):
    rows = [chat("Short?", "A"), chat("Long?", "BCDEFGHIJK"), chat("Brief?", "L")]
    data = write_rows(tmp_path / "rows.jsonl", rows)
    train(EVERYTHING, "optimizer.lr=1e-2", "train.steps=40", data=data)
    questions = [{"question": question} for question in ("Short?", "Long?", "Brief?")]
    lines = tiletune.predict("run", data=questions, output_dir="out", max_new_tokens=5)
    assert [line["cut"] for line in lines] == [False, True, False]
    with pytest.raises(tiletune.Error, match=r"predictions.jsonl:2: the prediction was cut"):
        train(EVERYTHING, data="out/predictions.jsonl", output_dir="student")
    words = ("generate", "checkpoint.path=run", "--prompt=Long?")
    assert "was cut" in command(*words, "--max-new-tokens=5")[1]
    assert "was cut" not in command(*words)[1]

    with counting_prompts() as start:
        lines = tiletune.predict("run", data=questions, output_dir="out", max_new_tokens=20)
    assert sum(len(call.args[1]) for call in start.call_args_list) == 1
    expected = [(" A", False), (" BCDEFGHIJK", False), (" L", False)]
    assert [(line["prediction"], line["cut"]) for line in lines] == expected
    assert train(EVERYTHING, data="out/predictions.jsonl", output_dir="student").final


def test_predict_does_not_resume_on_other_pixels(model, tmp_path):
    model = shutil.copytree(model, tmp_path / "model")
    Image.new("RGB", (9, 9), "red").save("a.bmp")
    keys = {"checkpoint": model, "data": "a.bmp", "output_dir": "out"}
    tiletune.predict(keys, max_new_tokens=1)
    Image.new("RGB", (9, 9), "blue").save("a.bmp")  # of the same size in bytes
    with pytest.raises(tiletune.Error, match=r"an image of .*:1 has changed"):
        tiletune.predict(keys, max_new_tokens=1)
    settings = json.loads((model / "processor_config.json").read_text())
    settings["image_processor"]["image_mean"] = [0, 0, 0]
    (model / "processor_config.json").write_text(json.dumps(settings))
    with pytest.raises(tiletune.Error, match="image normalization has changed"):
        tiletune.predict(keys, max_new_tokens=1)


def test_a_row_that_was_skipped_is_answered_once_it_fits(model):
    keys = {"checkpoint": model, "output_dir": "out", "data.bad_rows": "skip"}
    keys["data"] = [{"question": question} for question in ("A?", "B" * 90, "C?")]
    for _ in range(2):
        assert len(tiletune.predict(keys, "data.max_tokens=60", max_new_tokens=2)) == 2
    with counting_prompts() as start:
        lines = tiletune.predict(keys, max_new_tokens=2)
    assert sum(len(call.args[1]) for call in start.call_args_list) == 1
    assert lines == tiletune.predict(keys, output_dir="fresh", max_new_tokens=2)
    assert read_lines(Path("out/predictions.jsonl")) == lines


@pytest.mark.parametrize("nodes", [1, 2])
def test_rank_without_local_rank_names_a_node_whose_ranks_are_started(model, tmp_path, nodes):
    data = write_scans(tmp_path / "data", "ABCD", question="?")
    script = Path(sys.executable).with_name("tiletune")
    words = [script, "train", "--nproc-per-node=2", *overrides(model, data, "run", "train.steps=1")]
    cluster = {
        "WORLD_SIZE": str(nodes),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
    }
    agents = [
        subprocess.Popen(
            words, env=os.environ | cluster | {"RANK": str(node)}, stdout=subprocess.PIPE, text=True
        )
        for node in range(nodes)
    ]
    try:
        said = "".join(agent.communicate(timeout=300)[0] for agent in agents)
    finally:
        for agent in agents:
            agent.terminate()
    assert [agent.returncode for agent in agents] == [0] * nodes
    assert f"FSDP {2 * nodes} x TP 1" in said and len(metrics("run")) == 1


@pytest.mark.parametrize("key", ["checkpoint.path", "lora.adapter"])
def test_training_on_keeps_the_fit_and_the_system_prompt(llava, train, receipts, key, capsys):
    given = {"checkpoint": llava(), "data": receipts}
    first = train("lora.rank=2", "data.image_fit=crop", "data.system=Be brief", **given)
    capsys.readouterr()
    second = train(
        {key: str(first.adapter), "output_dir": "second"},
        "lora.rank=2",
        data=receipts,
        **({"checkpoint": llava()} if key == "lora.adapter" else {}),
    )
    said = capsys.readouterr().out
    assert "Be brief" in said and "middle square" in said
    assert "Be brief" in (second.final / "tiletune_defaults.json").read_text()
