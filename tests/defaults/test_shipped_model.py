"""What is shipped computes what was validated, and carries all that inference needs."""

import json
import shutil
import sys

import pytest
import torch
from huggingface_hub import ModelCard
from peft import LoraConfig, PeftModel, get_peft_model
from PIL import Image
from transformers import AutoProcessor, GenerationConfig

import tiletune
from benchmarks.llama_server import serving
from checkpoint.open import describe, open_source
from checkpoint.rounding import stochastic_round
from tests.defaults.conftest import EVERYTHING, write_scans
from tests.models.mllama.test_runtimes import OLD_TRANSFORMERS
from tests.support.oracle import load_transformers
from tests.support.receipts import asking, read_lines, their_reply, write_rows
from tests.support.runs import metrics, overrides, run_command, run_recipe, stored_tensors
from tiletune.cli import main
from tiletune.distributed.shards import full_slices
from tiletune.training.validation import validator


@pytest.fixture(scope="module")
def in_bf16(model, tmp_path_factory):
    main(
        [
            "convert",
            str(model),
            str(folder := tmp_path_factory.mktemp("bf16")),
            "--to=hf",
            "--dtype=bfloat16",
        ]
    )
    return folder


def share_kept(found, start, exact):
    """How much of the update from `start` to `exact` is in `found`."""
    ours, wanted = (
        torch.cat([(tensors[key].float() - start[key].float()).flatten() for key in start])
        for tensors in (found, exact)
    )
    return float(ours @ wanted / (wanted @ wanted))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rounding_keeps_a_small_update_and_does_not_depend_on_the_box(dtype):
    start = torch.randn(600, 2000, generator=torch.Generator().manual_seed(0)).to(dtype)
    exact, whole = start.float() * (1 + 2**-13), full_slices(start.shape)
    assert torch.equal(exact.to(dtype), start)
    found = stochastic_round(exact, dtype, "w", whole)
    assert share_kept({"w": found}, {"w": start}, {"w": exact}) == pytest.approx(1, abs=0.02)
    box = slice(7, 590), slice(33, 1500)
    assert torch.equal(stochastic_round(exact[box], dtype, "w", box), found[box])
    assert not torch.equal(stochastic_round(exact, dtype, "another", whole), found)
    assert torch.equal(stochastic_round(start.float(), dtype, "w", whole), start)


@pytest.mark.parametrize("method", ["lora.rank=4", "lora.rank=0"])
def test_a_bf16_export_keeps_a_short_fine_tune_and_is_the_same_on_every_mesh(
    ranks, in_bf16, scans, tmp_path, method
):
    keys = overrides(in_bf16, scans, tmp_path / "run", EVERYTHING, method, "optimizer.lr=5e-5")
    run_recipe([*keys, "train.steps=4"])
    final, start = stored_tensors("run/final"), stored_tensors(in_bf16)
    main(["convert", "run/checkpoints/step-4", "exact", "--to=hf", "--dtype=float32"])
    exact = stored_tensors("exact")
    assert share_kept({key: x.bfloat16() for key, x in exact.items()}, start, exact) < 0.7
    assert share_kept(final, start, exact) == pytest.approx(1, abs=0.1)
    for size, tp in ((2, 1), (4, 2)):
        shutil.rmtree("run/final")
        ranks(size).run(run_recipe, [*keys, "train.steps=4", f"mesh.tp={tp}"])
        torch.testing.assert_close(stored_tensors("run/final"), final, atol=0, rtol=0)
    for source in ("run/checkpoints/step-4", "exact"):
        main(["convert", source, "again", "--to=hf", "--dtype=bfloat16", "--overwrite"])
        torch.testing.assert_close(stored_tensors("again"), final, atol=0, rtol=0)


def test_an_adapter_that_is_loaded_in_bf16_is_its_export(train, in_bf16):
    run = train("lora.rank=4", EVERYTHING, checkpoint=in_bf16)
    ours, exported = (
        tiletune.load(folder, "train.precision=bf16")._model.state_dict()
        for folder in (run.adapter, run.final)
    )
    torch.testing.assert_close(ours, exported, atol=0, rtol=0)


def test_weights_that_trained_in_bf16_are_exported_as_they_were_validated(train, in_bf16, tmp_path):
    held_out = write_scans(tmp_path / "held", ["Red", "Grey"], seed=1, question="Colour?")
    run = train(EVERYTHING, "train.precision=bf16", checkpoint=in_bf16, validation=held_out)
    main(["convert", "run/checkpoints/step-1", "masters", "--to=hf", "--dtype=float32"])
    computed_with = {key: tensor.bfloat16() for key, tensor in stored_tensors("masters").items()}
    torch.testing.assert_close(stored_tensors(run.final), computed_with, atol=0, rtol=0)


@pytest.fixture
def scripted(train, tmp_path, monkeypatch):
    """`train`, with a validation at every step whose exact match is the next of these."""
    held_out = write_scans(tmp_path / "held", ["Red"], seed=1, question="Colour?")

    def run(scores, *keys):
        left = iter(scores)
        scripted = {"anls": 0.5}
        monkeypatch.setattr(
            validator, "reply_scores", lambda *_: scripted | {"exact_match": next(left)}
        )
        common = ("validation.every=1", "validation.metric=exact_match", "optimizer.lr=1e-3")
        return train(*common, *keys, validation=held_out)

    return run


def test_patience_keeps_the_best_and_the_run_stands_for_it(scripted, command):
    run = scripted([0.2, 0.6, 0.4, 0.3], "validation.patience=2", "train.steps=9")
    assert describe("run").folder.name == "best"
    result = tiletune.evaluate("run", data="held", max_new_tokens=1)
    assert result.scores[0].loss == pytest.approx(run.metrics[1]["val_loss"], abs=1e-5)
    _, best, final, *_ = command("compare", "run")[1].splitlines()
    assert best.split()[:2] == ["run/best", "2"] and "60.0%" in best
    assert final.split()[:2] == ["run/final", "4"]


@pytest.mark.parametrize("change", ["validation.metric=anls", "validation.keep_best=false"])
def test_a_resume_that_would_outdate_best_is_refused(scripted, change):
    run = scripted([0.9, 0.1], "validation.keep_best=true", "train.steps=2")
    before = stored_tensors(run.best)
    with pytest.raises(tiletune.Error, match="best holds the model with the best exact_match"):
        scripted([0.1], "validation.keep_best=true", "train.steps=3", change)
    torch.testing.assert_close(stored_tensors(run.best), before)


def test_keep_best_from_a_resume_on_writes_a_best_whose_own_score_is_compared(scripted, command):
    scripted([0.9], "train.steps=1")
    run = scripted([0.3, 0.2], "train.steps=3", "validation.keep_best=true")
    results = ModelCard.load(run.best / "README.md").data.eval_results
    assert {r.metric_type: r.metric_value for r in results}["exact_match"] == 0.3
    said = command("compare", "run")[1]
    assert "30.0%" in said and "90.0%" not in said


@pytest.mark.parametrize("name", ["run", "run/checkpoints/step-1", "final", "adapter", "converted"])
def test_a_model_is_asked_as_it_was_trained(train, tmp_path, command, name):
    data = write_scans(tmp_path / "bare", ["Red", "Blue"])
    run = train("data.prompt=Which colour?", "data.system=Be brief.", "lora.rank=2", data=data)
    shutil.copytree(run.final, "final")
    main(["convert", "run/adapter", "converted", "--to=hf"])
    keys = ["run/adapter" if name == "adapter" else name]
    system = {"role": "system", "content": [{"type": "text", "text": "Be brief."}]}
    messages, image = [system, *asking("Which colour?")], Image.open("bare/0.png")
    expected = their_reply(load_transformers(run.final), messages, [image], 8)
    assert expected != their_reply(load_transformers(run.final), messages[1:], [image], 8)

    [row] = tiletune.predict(*keys, data=[image], max_new_tokens=8)
    scored = tiletune.evaluate(*keys, data=data, max_new_tokens=8).predictions[0]
    for line in (row, scored):
        assert (line["question"], line["system"]) == ("Which colour?", "Be brief.")
        assert line["prediction"] == expected
    with pytest.warns(UserWarning, match="had not ended"):
        assert tiletune.load(*keys).generate(images=image, max_new_tokens=8) == expected
    flags = ("--image=bare/0.png", "--max-new-tokens=8")
    assert command("generate", f"checkpoint.path={keys[0]}", *flags)[1].startswith(expected)
    [row] = tiletune.predict(*keys, "data.system=''", "data.prompt=?", data=[image])
    assert row["question"] == "?" and "system" not in row


def test_a_question_that_every_row_asks_is_carried_too(train):
    assert tiletune.predict(train().final, data=["scans/0.png"])[0]["question"] == "Colour?"


def test_a_run_carries_its_columns_for_the_files_that_have_them(train, scans):
    rows = [
        {"Foto": row["file_name"], "Frage": "Farbe?", "Text": "Rot"} for row in read_lines(scans)
    ]
    german = write_rows(scans.with_name("german.jsonl"), rows)
    train({"data.columns": {"image": "Foto", "question": "Frage", "answer": "Text"}}, data=german)
    for data, expected in ((german, ("Farbe?", ["Rot"])), (scans, ("Colour?", ["Red"]))):
        row = tiletune.evaluate("run", data=data, max_new_tokens=1).predictions[0]
        assert (row["question"], row["answers"]) == expected and len(row["images"]) == 1


def test_a_converted_adapter_stops_and_decodes_greedily(tiny, scans, tmp_path):
    base = shutil.copytree(tiny(), tmp_path / "base")
    ids = AutoProcessor.from_pretrained(base).tokenizer.convert_tokens_to_ids
    sampling = {"eos_token_id": ids("<|end_of_text|>"), "do_sample": True, "temperature": 0.6}
    (base / "generation_config.json").write_text(json.dumps(sampling))
    run_recipe(overrides(base, scans, "run", "lora.rank=2", "train.steps=1"))
    main(["convert", "run/adapter", "converted", "--to=hf"])
    for folder in ("converted", "run/final"):
        settings = GenerationConfig.from_pretrained(folder)
        assert ids("<|eot_id|>") in settings.eos_token_id
        assert settings.get_generation_mode() == "greedy_search"
        settings.save_pretrained(tmp_path / "saved")  # which refuses settings that conflict


def test_llama_server_decodes_an_export_greedily_by_default(train, program, tmp_path):
    program("llama-server")
    main(["convert", str(train().final), "gguf", "--to=gguf"])
    with serving(tmp_path / "gguf", "--no-warmup") as server:
        assert server.request("props")["default_generation_settings"]["params"]["temperature"] == 0


def test_another_trainers_adapter_brings_its_template_and_image_settings(model, scans, command):
    theirs, processor = load_transformers(model)
    settings = LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    adapted = get_peft_model(theirs, settings)
    processor.chat_template = "Tiles only." + processor.chat_template
    processor.image_processor.do_image_splitting = False
    for part in (adapted, processor):
        part.save_pretrained("adapter")
    expected = their_reply((adapted, processor), asking("Colour?"), [Image.open("scans/0.png")], 8)
    main(["convert", "adapter", "merged", "--to=hf"])
    for folder in ("adapter", "merged"):
        said = command("check-data", f"checkpoint.path={folder}", f"data.path={scans}")[1]
        assert "Tiles only." in said and "1x1: 4" in said
        assert tiletune.predict(folder, data=scans, max_new_tokens=8)[0]["prediction"] == expected


IN_OLD_PEFT = """
import sys, torch
sys.modules["kernels"] = sys.modules["torchao"] = None  # those installed need later libraries
import peft, transformers
assert transformers.__version__.startswith("4.")
base = transformers.LlavaForConditionalGeneration.from_pretrained("run/base")
peft.PeftModel.from_pretrained(base, "run/adapter").merge_and_unload().save_pretrained("merged")
"""


@pytest.mark.skipif(not OLD_TRANSFORMERS.is_dir(), reason=".ci/run installs transformers 4.54")
def test_a_llava_adapter_loads_whole_in_transformers_4(train, llava):
    keys = ("lora.rank=2", EVERYTHING, "model.tile_size=42", "optimizer.lr=1e-2")
    run = train(*keys, checkpoint=llava())
    done = run_command(["env", f"PYTHONPATH={OLD_TRANSFORMERS}", sys.executable, "-c", IN_OLD_PEFT])
    assert done.returncode == 0, done.stderr
    torch.testing.assert_close(stored_tensors("merged"), stored_tensors(run.final))


@pytest.mark.parametrize("format", ["meta", "torchtune"])
def test_a_run_from_a_native_folder_is_trained_as_transformers_computes(tiny, train, format):
    main(["convert", str(tiny()), "native", f"--to={format}", "--numerics=meta"])
    assert open_source("native").description.spec.numerics == "meta"
    assert describe(str(train(checkpoint="native").final)).spec.numerics == "transformers"


@pytest.mark.parametrize("grid", [46, 52, 56, 60])
def test_a_size_at_which_vllm_misnumbers_patches_is_refused(model, train, command, grid):
    boundaries = torch.arange(1 / grid, 1, 1 / grid)
    theirs = torch.bucketize(torch.arange(grid) / grid, boundaries, right=True)
    assert not torch.equal(theirs, torch.arange(grid))
    assert "vLLM" in command("convert", model, "out", "--to=hf", f"--tile-size={4 * grid}")[1]
    with pytest.raises(tiletune.Error, match=f"{grid} patches a side, at which vLLM"):
        train(f"model.tile_size={4 * grid}")
    assert describe(str(model)).spec.resized(4 * grid)  # as a stored model of that size needs


@pytest.mark.parametrize("parts", ["[encoder,fusion,decoder]", "[decoder]", "[encoder]"])
def test_an_adapter_lists_just_its_modules_and_its_card_says_what_to_serve(train, parts):
    run = train("lora.rank=2", f"train.trainable={parts}")
    listed = json.loads((run.adapter / "adapter_config.json").read_text())["target_modules"]
    assert isinstance(listed, list) and ("down_proj" in listed) == ("decoder" in parts)
    loaded = PeftModel.from_pretrained(load_transformers("run/base")[0], run.adapter)
    adapted = [name for name in loaded.state_dict() if "lora_" in name]
    assert {name.replace(".default", "") for name in adapted} == stored_tensors(run.adapter).keys()
    assert "merged model. Serve that one" in (run.adapter / "README.md").read_text()
    assert metrics(run.output_dir, "lr") == [1e-4]
