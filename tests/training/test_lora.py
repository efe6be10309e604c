"""Adapters that we write load in PEFT, and PEFT's load here."""

import json
import shutil
import warnings

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict

from checkpoint.errors import CheckpointError
from checkpoint.formats.dcp.folder import read_weights
from checkpoint.opening import open_source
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
    with pytest.raises(CheckpointError, match=f"asks for {named}, and only plain LoRA"):
        open_source(str(tmp_path))
