"""Adapters that we write load in PEFT, and PEFT's load here."""

import json
import shutil
import warnings
from dataclasses import replace

import pytest
import torch
from peft import AutoPeftModel, LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict
from transformers import AutoModelForImageTextToText

from checkpoint.adapter.peft import read_adapter, read_origin, write_adapter
from checkpoint.errors import CheckpointError
from checkpoint.formats.dcp.folder import read_weights
from checkpoint.open import describe, open_source
from tests.checkpoint.weights import edit_json
from tests.support.local_model import all_logits, load_model
from tests.support.oracle import encode, load_transformers, our_samples, read_rows, token_mean_loss
from tests.support.runs import (
    ROWS,
    metrics,
    overrides,
    refusal,
    run_recipe,
    stored_tensors,
    write_dataset,
)
from tiletune.cli import main

LORA = ("lora.rank=2", "train.trainable=[encoder,fusion,decoder]", "train.steps=2")
CASES = {
    "FSDP": (),
    "TP and a resize": ("mesh.tp=2", "model.tile_size=42", "lora.dropout=0.1"),
    "frozen tables": (
        "model.tile_size=42",
        "lora.train_tables=false",
        "lora.targets=[q_proj,k_proj]",
    ),
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="module")
def trained(ranks, tiny, data, tmp_path_factory):
    done = {}

    def run(case):
        if case not in done:
            output = tmp_path_factory.mktemp("run")
            pairs = overrides(tiny(), data, output, *LORA, "optimizer.lr=2e-2", *CASES[case])
            ranks(2).run(run_recipe, pairs)
            done[case] = output
        return done[case]

    return run


def with_peft(base, adapter):
    model, processor = load_transformers(base)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", module="peft")
        warnings.filterwarnings("ignore", "Found an incompatible version of torchao")
        return PeftModel.from_pretrained(model, adapter).eval(), processor


@torch.no_grad()
def logits_of(model, processor, data):
    return [model(**encode(processor, *row)).logits[0] for row in read_rows(data)]


def our_logits(location, data):
    return list(all_logits(load_model(location), *our_samples(location, data)))


@pytest.mark.parametrize("case", CASES)
def test_peft_on_the_named_base_equals_ours_and_the_merged_export(trained, data, case):
    output = trained(case)
    adapter = output / "adapter"
    base = json.loads((adapter / "adapter_config.json").read_text())["base_model_name_or_path"]
    base = adapter / base if base else read_origin(adapter).base
    model, processor = with_peft(base, adapter)
    loaded = get_peft_model_state_dict(model, save_embedding_layers=False)
    torch.testing.assert_close(loaded, stored_tensors(adapter), atol=0, rtol=0)

    expected = logits_of(model, processor, data)
    assert not torch.allclose(logits_of(*load_transformers(base), data)[0], expected[0], atol=1e-2)
    candidates = [logits_of(*load_transformers(output / "final"), data)]
    candidates += [our_logits(path, data) for path in (adapter, output / "checkpoints" / "step-2")]
    for logits in candidates:
        torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)


def test_a_resized_adapter_does_not_load_on_the_original_base_in_peft(trained, tiny):
    with pytest.raises(RuntimeError, match="size mismatch"):
        with_peft(tiny(), trained("frozen tables") / "adapter")


def test_the_wrong_base_is_refused(ranks, trained, tiny, data, tmp_path):
    adapter = trained("FSDP") / "adapter"
    pairs = overrides(tiny(grid=False), data, tmp_path, f"lora.adapter={adapter}")
    assert "was not trained on" in ranks(1).run(refusal, pairs)[0]


def test_a_moved_run_folder_finds_its_base_and_a_lone_adapter_says_what_it_needs(trained, tmp_path):
    moved = shutil.copytree(trained("TP and a resize"), tmp_path / "moved")
    config = moved / "adapter" / "adapter_config.json"
    config.write_text(
        json.dumps(json.loads(config.read_text()) | {"base_model_name_or_path": "/x"})
    )
    assert open_source(str(moved / "adapter")).description.spec.vision.tile_size == 42
    shutil.rmtree(moved / "base")
    with pytest.raises(CheckpointError, match=r"checkpoint\.path=BASE lora\.adapter="):
        open_source(str(moved / "adapter"))


def test_check_data_reports_the_geometry_of_an_adapter(trained, tiny, data, tmp_path, capsys):
    adapter = trained("TP and a resize") / "adapter"
    main(["check-data", *overrides(tiny(), data, tmp_path, f"lora.adapter={adapter}")])
    assert "42 (this run)" in capsys.readouterr().out


def test_checkpoints_hold_only_what_trains(trained):
    names = read_weights(trained("FSDP") / "checkpoints" / "step-2")
    assert names and all(".lora_" in name for name in names)


def test_a_run_with_dropout_resumes_bit_for_bit(ranks, trained, tiny, data, tmp_path):
    settings = (*LORA, "optimizer.lr=2e-2", *CASES["TP and a resize"], "checkpoint.every=1")
    pairs = overrides(tiny(), data, tmp_path, *settings)
    ranks(2).run(run_recipe, pairs)
    for name in ("checkpoints/step-2", "adapter", "final"):
        shutil.rmtree(tmp_path / name)
    ranks(2).run(run_recipe, pairs)
    for name in ("adapter", "final"):
        resumed, straight = (
            stored_tensors(f / name) for f in (tmp_path, trained("TP and a resize"))
        )
        torch.testing.assert_close(resumed, straight, atol=0, rtol=0)


def test_training_continues_from_an_adapter_that_peft_wrote(ranks, tiny, data, tmp_path):
    model, processor = load_transformers(tiny())
    settings = LoraConfig(
        r=4,
        target_modules=["q_proj", "k_proj", "fc2", "down_proj"],
        rank_pattern={"k_proj": 2},
        use_rslora=True,
        init_lora_weights=False,
        modules_to_save=["multi_modal_projector"],
    )
    torch.manual_seed(0)
    model = get_peft_model(model, settings)
    with torch.no_grad():
        for weight in model.parameters():
            weight.mul_(0.5 if weight.requires_grad else 1)
    model.save_pretrained(tmp_path / "peft")
    expected = logits_of(model, processor, data)
    torch.testing.assert_close(our_logits(tmp_path / "peft", data), expected, atol=1e-4, rtol=0)

    start = (f"lora.adapter={tmp_path / 'peft'}", f"train.batch_size={len(ROWS)}", "mesh.tp=2")
    ranks(2).run(run_recipe, overrides(tiny(), data, tmp_path / "run", *start))
    loss = token_mean_loss(model, processor, read_rows(data)).item()
    assert metrics(tmp_path / "run", "loss") == [pytest.approx(loss, abs=1e-4)]
    torch.testing.assert_close(
        logits_of(*with_peft(tiny(), tmp_path / "run" / "adapter"), data),
        logits_of(*load_transformers(tmp_path / "run" / "final"), data),
        atol=1e-4,
        rtol=0,
    )


@pytest.mark.parametrize(
    ("setting", "named"),
    [
        ({"init_lora_weights": "pissa"}, "init_lora_weights=pissa"),
        ({"init_lora_weights": "olora"}, "init_lora_weights=olora"),
        ({"alora_invocation_tokens": [1]}, "alora_invocation_tokens"),
        ({"a_later_method": True}, "a_later_method"),
    ],
)
def test_a_setting_that_changes_what_the_factors_mean_is_refused(tiny, tmp_path, setting, named):
    config = LoraConfig(target_modules=["q_proj"], base_model_name_or_path=str(tiny()))
    config.save_pretrained(tmp_path)
    path = tmp_path / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | setting))
    with pytest.raises(CheckpointError, match=f"asks for {named}, and only LoRA and DoRA"):
        open_source(str(tmp_path))


@pytest.fixture
def by_peft(tiny, data, tmp_path):
    """`by_peft(**options)` saves an adapter in tmp_path / "peft", and returns its logits."""

    def save(targets=("q_proj",), **options):
        model, processor = load_transformers(tiny())
        settings = LoraConfig(target_modules=list(targets), init_lora_weights=False)
        model = get_peft_model(model, settings)
        model.save_pretrained(tmp_path / "peft", save_embedding_layers=False, **options)
        return logits_of(model, processor, data)

    return save


def test_a_pickled_adapter_opens_and_converts_onto_another_copy_of_its_base(
    by_peft, tiny, data, tmp_path, capsys
):
    expected, adapter = by_peft(safe_serialization=False), tmp_path / "peft"
    assert (adapter / "adapter_model.bin").exists()
    edit_json(adapter / "adapter_config.json", lambda c: c.update(base_model_name_or_path="/gone"))
    command = ["convert", str(adapter), str(tmp_path / "merged"), "--to=hf"]
    with pytest.raises(SystemExit):
        main(command)
    assert "--base BASE" in capsys.readouterr().err
    main([*command, f"--base={tiny()}"])
    found = logits_of(*load_transformers(tmp_path / "merged"), data)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)

    inside = shutil.move(adapter, tmp_path / "merged" / "adapter")
    with pytest.raises(SystemExit):
        main(["convert", str(inside), *command[2:], f"--base={tiny()}", "--overwrite"])
    assert "would delete the source" in capsys.readouterr().err and inside.exists()


def test_an_adapter_beside_whole_weights_applies_to_those_as_in_transformers(
    by_peft, tiny, data, tmp_path
):
    on_the_named_base = by_peft()
    folder = shutil.copytree(tiny(grid=False), tmp_path / "peft", dirs_exist_ok=True)
    expected = logits_of(
        AutoModelForImageTextToText.from_pretrained(folder), load_transformers(tiny())[1], data
    )
    assert not torch.allclose(expected[0], on_the_named_base[0], atol=1e-2)
    torch.testing.assert_close(our_logits(folder, data), expected, atol=1e-4, rtol=0)


def test_every_reading_of_an_adapter_lists_its_layers_in_one_order(by_peft, tiny, tmp_path):
    by_peft(["q_proj", "v_proj"])
    spec = describe(str(tiny())).spec
    orders = {tuple(read_adapter(tmp_path / "peft", spec).layers) for _ in range(5)}
    assert len(orders) == 1 and len(orders.pop()) == 16


def test_an_adapter_on_an_embedding_is_refused_with_the_cause(by_peft, tmp_path):
    by_peft(["q_proj", "embed_tokens"])
    with pytest.raises(CheckpointError, match="has LoRA on an embedding"):
        open_source(str(tmp_path / "peft"))


def test_pefts_auto_class_loads_our_adapter_from_its_folder(trained, data, monkeypatch):
    adapter = trained("TP and a resize") / "adapter"
    monkeypatch.chdir(adapter)
    processor = load_transformers(adapter.parent / "final")[1]
    found = logits_of(AutoPeftModel.from_pretrained(adapter), processor, data)
    torch.testing.assert_close(found, our_logits(adapter, data), atol=1e-4, rtol=0)


def test_a_hub_bases_revision_has_pefts_own_field(trained, tiny, tmp_path):
    model = describe(str(tiny()))
    adapter = read_adapter(trained("FSDP") / "adapter", model.spec)
    origin = replace(adapter.origin, base="org/model@v2")
    write_adapter(replace(adapter, folder=tmp_path, origin=origin), model, 0.0, False)
    config = LoraConfig.from_pretrained(tmp_path)
    assert (config.base_model_name_or_path, config.revision) == ("org/model", "v2")
    assert read_origin(tmp_path).base == "org/model@v2"
