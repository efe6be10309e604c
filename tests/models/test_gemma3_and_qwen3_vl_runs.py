"""Every command, on tiny models of the two families whose decoders differ from Llama's."""

import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers
from peft import LoraConfig, PeftModel, get_peft_model

from checkpoint.assets.bundle import Assets
from checkpoint.convert import convert
from checkpoint.fingerprint import weights_fingerprint
from checkpoint.open import describe, open_source
from tests.support.comparing import their_inputs, their_loss, their_token_mean
from tests.support.llava import as_released
from tests.support.oracle import load_transformers, read_rows
from tests.support.qwen3_vl import RELEASES as QWEN3_VL_RELEASES
from tests.support.receipts import read_lines
from tests.support.runs import (
    last_gradients,
    metrics,
    overrides,
    refusal,
    run_recipe,
    stored_tensors,
    write_dataset,
)
from tiletune.cli import main
from tiletune.models.gemma3.config import RELEASES as GEMMA3_RELEASES
from tiletune.models.registry import family_of, spec_from_config, tensor_shapes

EVERY_PART = "train.trainable=[encoder,fusion,decoder]"
RESOLUTIONS = {
    "gemma3": ("model.tile_size=84", "model.scale_factor=3"),
    "qwen3_vl": ("model.max_pixels=1500",),
}
PARAMETERS = {
    "google/gemma-3-4b-it": 4_300_079_472,
    "google/gemma-3-12b-it": 12_187_325_040,
    "google/gemma-3-27b-it": 27_432_406_640,
    "Qwen/Qwen3-VL-2B-Instruct": 2_127_532_032,
    "Qwen/Qwen3-VL-4B-Instruct": 4_437_815_808,
    "Qwen/Qwen3-VL-8B-Instruct": 8_767_123_696,
    "Qwen/Qwen3-VL-32B-Instruct": 33_357_390_064,
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="module", params=RESOLUTIONS)
def family(request):
    return request.param


@pytest.fixture
def keys(model_of, family, data):
    resized = (EVERY_PART, *RESOLUTIONS[family])
    return lambda output, *more: overrides(model_of(family), data, output, *resized, *more)


@pytest.mark.parametrize("name", PARAMETERS)
def test_keys_and_shapes_are_those_of_the_releases_on_the_meta_device(tmp_path, name):
    config = (GEMMA3_RELEASES | QWEN3_VL_RELEASES)[name]
    (tmp_path / "config.json").write_text(json.dumps(config))
    spec = spec_from_config(config, Assets(Path(), {}))
    with torch.device("meta"):
        stated = transformers.AutoConfig.from_pretrained(tmp_path)
        theirs = transformers.AutoModelForImageTextToText.from_config(stated)
    shapes = {family_of(spec).module_key(n): shape for n, shape in tensor_shapes(spec).items()}
    assert shapes == {key: weight.shape for key, weight in theirs.named_parameters()}
    assert theirs.num_parameters() == PARAMETERS[name]


@pytest.mark.parametrize(
    ("size", "mesh"), [(1, "tp=1"), (2, "tp=1"), (2, "tp=2"), (4, "tp=2"), (4, "replicate=2")]
)
def test_a_resumed_steps_loss_and_gradients_equal_transformers_on_every_mesh(
    ranks, keys, data, tmp_path, size, mesh
):
    ranks(2).run(run_recipe, keys(tmp_path, "train.batch_size=7", "train.steps=1"))
    model, processor = load_transformers(tmp_path / "final")
    (loss := their_token_mean(model, processor, data)).backward()
    pairs = keys(tmp_path, "train.batch_size=7", "train.steps=2", f"mesh.{mesh}")
    found = ranks(size).run(last_gradients, pairs)[0]
    key = family_of(describe(str(tmp_path)).spec).module_key
    assert metrics(tmp_path, "loss")[1] == pytest.approx(loss.item(), abs=1e-4)
    torch.testing.assert_close(
        {key(name): gradient for name, gradient in found.items()},
        {name: weight.grad for name, weight in model.named_parameters()},
        atol=1e-5,
        rtol=1e-4,
    )


@pytest.mark.parametrize("tied", [True, False])
def test_with_no_steps_the_export_is_the_source(ranks, model_of, family, data, tmp_path, tied):
    source = model_of(family, tied=tied, dtype=torch.bfloat16)
    ranks(4).run(
        run_recipe, overrides(source, data, tmp_path / "run", "train.steps=0", "mesh.tp=2")
    )
    convert(open_source(str(tmp_path / "run")), tmp_path / "dcp", "dcp")
    convert(open_source(str(tmp_path / "dcp")), tmp_path / "hf", "hf")
    for folder in (tmp_path / "run" / "final", tmp_path / "hf"):
        torch.testing.assert_close(stored_tensors(folder), as_released(source), atol=0, rtol=0)
        assert len({weights_fingerprint(open_source(str(f))) for f in (folder, source)}) == 1
        theirs, expected = (load_transformers(f)[0].state_dict() for f in (folder, source))
        torch.testing.assert_close(theirs, expected, atol=0, rtol=0)


@pytest.mark.parametrize("rule", ["null", "bilinear"])
def test_a_sharded_load_resizes_gemmas_table_as_plain_torch_does(
    ranks, gemma3, data, tmp_path, rule
):
    keys = ("model.tile_size=84", f"model.resize={rule}", "train.steps=0", "mesh.tp=2")
    ranks(4).run(run_recipe, overrides(gemma3(), data, tmp_path, *keys))
    found, source = stored_tensors(tmp_path / "final"), as_released(gemma3())
    table = "vision_tower.vision_model.embeddings.position_embedding.weight"
    grid = source.pop(table).T.reshape(1, -1, 4, 4)
    resized = grid.repeat(1, 1, 2, 2)[..., :6, :6]
    if rule == "bilinear":
        resized = F.interpolate(grid, 6, mode="bilinear", align_corners=True)
    torch.testing.assert_close(found.pop(table), resized[0].flatten(1).T)
    torch.testing.assert_close(found, source, atol=0, rtol=0)


def test_peft_eval_predict_and_generate_get_what_transformers_does_from_a_lora_run(
    ranks, model_of, family, keys, data, tmp_path, capsys
):
    more = ("train.steps=2", "lora.rank=2", "lora.train_tables=true", "optimizer.lr=2e-2")
    ranks(4).run(
        run_recipe, keys(run := tmp_path / "run", *more, "mesh.tp=2", f"validation.path={data}")
    )
    expected = pytest.approx(metrics(run, "val_loss")[-1], abs=1e-4)
    model, processor = load_transformers(run / "final")
    # A limit on pixels changes no weight, so PEFT can take the source as the base.
    assert (run / "base").exists() == (family == "gemma3")
    base = load_transformers(run / "base" if family == "gemma3" else model_of(family))[0]
    assert their_loss(base, processor, data) != expected
    adapted = PeftModel.from_pretrained(base, run / "adapter")
    assert [their_loss(one, processor, data) for one in (model, adapted)] == [expected] * 2
    flags = ("--max-new-tokens=5", "--nproc-per-node=1")
    main(["eval", *overrides(run / "adapter", data, tmp_path / "eval"), *flags])
    assert json.loads((tmp_path / "eval" / "scores.json").read_text())[0]["loss"] == expected

    replies = []
    for messages, images in read_rows(data):
        prompt = their_inputs(processor, messages[:-1], images, prompt=True)
        reply = model.generate(**prompt, max_new_tokens=5)[0, prompt["input_ids"].shape[1] :]
        replies.append(processor.decode(reply, skip_special_tokens=True))
    main(["predict", *overrides(run, data, tmp_path / "predict"), *flags])
    lines = read_lines(tmp_path / "predict" / "predictions.jsonl")
    assert [line["prediction"] for line in lines] == replies and len(set(replies)) > 1
    capsys.readouterr()
    question = ["--prompt=What is it?", f"--image={data.parent / '1x1.png'}", flags[0]]
    main(["generate", f"checkpoint.path={run}", *question])
    assert capsys.readouterr().out == replies[0] + "\n"


def test_pefts_adapter_of_every_layer_merges_as_there_and_has_the_layers_that_we_adapt(
    ranks, model_of, family, data, tmp_path
):
    settings = LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    model = get_peft_model(load_transformers(model_of(family))[0], settings)
    model.save_pretrained(tmp_path / "adapter")
    convert(open_source(str(tmp_path / "adapter")), tmp_path / "hf", "hf")
    merged = load_transformers(tmp_path / "hf")[0].state_dict()
    torch.testing.assert_close(merged, model.merge_and_unload().state_dict())
    more = (EVERY_PART, "lora.rank=2", "train.steps=1")
    run_recipe(overrides(model_of(family), data, tmp_path / "run", *more))
    ours = {
        key for key in stored_tensors(tmp_path / "run" / "adapter") if "vision_model" not in key
    }
    assert ours == stored_tensors(tmp_path / "adapter").keys()


def test_a_run_does_not_resume_at_another_resolution(keys, family, tmp_path):
    run_recipe(keys(tmp_path, "train.steps=1"))
    other = "model.tile_size=42" if family == "gemma3" else "model.max_pixels=700"
    name, _, value = other.partition("=")
    assert f"is now {value}" in (message := refusal(keys(tmp_path, "train.steps=2", other)))
    assert name in message


def test_check_data_and_plan_know_its_tokens(model_of, keys, family, tmp_path, capsys):
    main(["check-data", *keys(tmp_path)])
    shown = capsys.readouterr().out
    if family == "gemma3":
        assert "<image_soft_token> x 4 <end_of_image>" in shown and "board.<end_of_turn>]]" in shown
    else:
        assert "<|image_pad|> x 9 <|vision_end|>" in shown and "board.<|im_end|>]]" in shown
        assert "1500 (this run)" in shown and "tile size" not in shown
    main(["plan", "--gpus=2", "--json", "--tokens=20", *keys(tmp_path, "mesh.tp=2")])
    whole = load_transformers(model_of(family))[0].num_parameters()
    assert json.loads(capsys.readouterr().out)["parameters"] == whole
