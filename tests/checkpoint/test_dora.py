"""DoRA adapters that PEFT saved, against its merge_and_unload."""

import pytest
import torch
from peft import LoraConfig, get_peft_model

import tiletune
from checkpoint.errors import CheckpointError
from checkpoint.open import open_source
from tests.checkpoint.weights import edit_json
from tests.support.oracle import load_transformers, read_rows, token_mean_loss
from tests.support.runs import ROWS, metrics, overrides, run_recipe, write_dataset
from tiletune.cli import main

TARGETS = ["q_proj", "k_proj", "o_proj", "down_proj", "fc2"]


def save_dora(base, folder):
    """Returns PEFT's merge, and the processor."""
    model, processor = load_transformers(base)
    settings = LoraConfig(
        r=4,
        target_modules=TARGETS,
        rank_pattern={"k_proj": 2},
        use_dora=True,
        init_lora_weights=False,
    )
    torch.manual_seed(0)
    model = get_peft_model(model, settings)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if "magnitude" in name:
                weight.mul_(torch.rand_like(weight) + 0.5)
    model.save_pretrained(folder)
    return model.merge_and_unload(), processor


@pytest.mark.parametrize("family", ["mllama", "idefics3"])
def test_it_converts_to_pefts_weights(family, shallow, idefics3, tmp_path):
    base = shallow() if family == "mllama" else idefics3("smolvlm")
    expected, _ = save_dora(base, tmp_path / "dora")
    main(["convert", str(tmp_path / "dora"), str(tmp_path / "merged"), "--to=hf"])
    found, _ = load_transformers(tmp_path / "merged")
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), atol=1e-6, rtol=1e-5)


def test_sharded_training_and_eval_start_from_pefts_merge(ranks, shallow, tmp_path):
    adapter, data = tmp_path / "dora", write_dataset(tmp_path / "data")
    loss = token_mean_loss(*save_dora(shallow(), adapter), read_rows(data)).item()
    for tp in (1, 2):
        keys = f"train.batch_size={len(ROWS)}", f"mesh.tp={tp}", "lora.rank=2"
        ranks(2).run(run_recipe, overrides(adapter, data, tmp_path / f"run{tp}", *keys))
        assert metrics(tmp_path / f"run{tp}", "loss") == [pytest.approx(loss, abs=1e-4)]
    found = tiletune.evaluate(shallow(), f"lora.adapter={adapter}", data=data, max_new_tokens=1)
    assert found.scores[0].loss == pytest.approx(loss, abs=1e-4)


def test_it_is_never_applied_as_plain_lora(shallow, tmp_path):
    adapter, data = tmp_path / "dora", write_dataset(tmp_path / "data")
    save_dora(shallow(), adapter)
    with pytest.raises(tiletune.Error, match="is a DoRA adapter"):
        tiletune.train(*overrides(shallow(), data, tmp_path / "run", f"lora.adapter={adapter}"))
    with pytest.raises(tiletune.Error, match="is a DoRA adapter"):
        tiletune.load(adapter, "model.quantize=nf4")
    edit_json(adapter / "adapter_config.json", lambda config: config.update(use_dora=False))
    with pytest.raises(
        CheckpointError, match="has DoRA's magnitude vectors, and use_dora is false"
    ):
        open_source(str(adapter))
