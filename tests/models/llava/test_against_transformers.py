import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

from checkpoint.assets.bundle import Assets
from checkpoint.convert import convert
from checkpoint.errors import CheckpointError
from checkpoint.fingerprint import weights_fingerprint
from checkpoint.open import describe, open_source
from tests.support.comparing import check_model, check_samples, our_samples, their_inputs
from tests.support.llava import TEMPLATE, as_released
from tests.support.oracle import read_rows
from tests.support.runs import IMAGE, ROWS, chat, stored_tensors, text, write_dataset
from tiletune.config.schema import DataConfig
from tiletune.data.conversation import BadRow
from tiletune.data.processor import Processor
from tiletune.models.registry import family_of, spec_from_config, tensor_shapes


def as_trained(folder):
    source = describe(str(folder))
    return Processor(source, DataConfig(), "26 Jul 2024").as_trained(source).assets


@pytest.mark.parametrize(
    ("kind", "size"), [({}, None), ({}, 56), ({"legacy": True, "pads": True}, 42)]
)
def test_an_export_computes_what_transformers_does(llava, tmp_path, kind, size):
    data = write_dataset(tmp_path / "data", [*ROWS, chat("<b>é</b>", "7 €")])
    convert(open_source(str(llava(**kind))), folder := tmp_path / "hf", "hf", tile_size=size)
    as_trained(folder).write(folder)
    theirs = transformers.AutoProcessor.from_pretrained(folder)
    assert check_samples(folder, data, theirs) == [1, 0, 0, 1, 2, 2, 1, 0]
    check_model(folder, data)


def test_the_released_templates_prompts_stay_and_its_answers_gain_a_stop_token(llava, tmp_path):
    data = write_dataset(tmp_path, [row for row in ROWS if len(row["messages"]) == 2])
    theirs = transformers.AutoProcessor.from_pretrained(llava())
    rows = zip(our_samples(llava(), data)[1], read_rows(data), strict=True)
    for sample, (messages, images) in rows:
        prompt = their_inputs(theirs, messages[:1], images, prompt=True)["input_ids"][0].tolist()
        whole = their_inputs(theirs, messages, images)["input_ids"][0].tolist()
        assert sample.tokens == [*whole[:-1], theirs.tokenizer.eos_token_id]
        assert sample.tokens[: sample.supervised.index(True)] == prompt


def test_image_settings_that_are_left_out_are_clips(llava, tmp_path):
    folder, data = shutil.copytree(llava(), tmp_path / "model"), write_dataset(tmp_path, ROWS[:1])
    assets = as_trained(folder)
    stated = {k: v for k, v in assets.image_settings().items() if not k.endswith(("mean", "std"))}
    assets.with_image_settings(stated).write(folder)
    assert check_samples(folder, data, transformers.AutoProcessor.from_pretrained(folder)) == [1]


def test_another_template_is_left_as_it_is(llava, tmp_path):
    folder = shutil.copytree(llava(), tmp_path / "model")
    (folder / "chat_template.jinja").write_text(own := "Be brief. " + TEMPLATE)
    assert as_trained(folder).chat_template() == own


def test_keys_and_shapes_are_those_of_the_7b_on_the_meta_device():
    text = {"model_type": "llama", "max_position_embeddings": 4096, "vocab_size": 32064}
    vision = {"model_type": "clip_vision_model", "hidden_size": 1024, "intermediate_size": 4096}
    vision |= {"num_attention_heads": 16, "num_hidden_layers": 24}
    config = {"text_config": text, "vision_config": vision | {"image_size": 336, "patch_size": 14}}
    spec = spec_from_config(config | {"model_type": "llava"}, Assets(Path(), {}))
    with torch.device("meta"):
        theirs = transformers.LlavaForConditionalGeneration(transformers.LlavaConfig(**config))
        ours = family_of(spec).build().weights()
    assert {name: weight.shape for name, weight in ours.items()} == tensor_shapes(spec)
    shapes = {family_of(spec).module_key(name): ours[name].shape for name in ours}
    assert shapes == {name: weight.shape for name, weight in theirs.state_dict().items()}
    assert theirs.num_parameters() == 7_063_427_072


def test_dcp_and_back_keeps_every_bit_under_the_keys_that_transformers_4_wrote(llava, tmp_path):
    convert(source := open_source(str(llava())), tmp_path / "dcp", "dcp")
    convert(open_source(str(tmp_path / "dcp")), tmp_path / "hf", "hf")
    found = stored_tensors(tmp_path / "hf")
    assert {"vision_tower.vision_model.pre_layrnorm.bias", "language_model.lm_head.weight"} < set(
        found
    )
    torch.testing.assert_close(found, as_released(llava()), atol=0, rtol=0)
    assert weights_fingerprint(open_source(str(tmp_path / "hf"))) == weights_fingerprint(source)


@pytest.mark.parametrize("tower", ["model.vision_tower", "model.vision_tower.vision_model"])
def test_a_saved_state_dict_opens_too(llava, tmp_path, tower):
    folder = shutil.copytree(llava(), tmp_path / "model")
    weights = transformers.LlavaForConditionalGeneration.from_pretrained(llava()).state_dict()
    renamed = {key.replace("model.vision_tower", tower): value for key, value in weights.items()}
    assert renamed.keys() != load_file(folder / "model.safetensors").keys()
    save_file(renamed, folder / "model.safetensors")
    assert len({weights_fingerprint(open_source(str(f))) for f in (folder, llava())}) == 1


def test_a_sliver_of_an_image_is_a_bad_row(llava, tmp_path):
    data = write_dataset(tmp_path, [chat([IMAGE, text("A?")], "B.", images=["1x1.png"])])
    Image.new("RGB", (1, 201)).save(tmp_path / "1x1.png")
    with pytest.raises(BadRow, match=r"train\.jsonl:1: an image of 1 x 201 px"):
        our_samples(llava(), data)


@pytest.mark.parametrize(
    ("file", "section", "setting"),
    [
        ("config.json", None, {"vision_feature_layer": [-2, -1]}),
        ("config.json", None, {"vision_feature_layer": 4}),
        ("config.json", None, {"vision_feature_select_strategy": "full"}),
        ("config.json", "text_config", {"model_type": "mistral"}),
        ("config.json", "vision_config", {"model_type": "siglip_vision_model"}),
        ("processor_config.json", "image_processor", {"crop_size": {"height": 14, "width": 14}}),
        ("processor_config.json", "image_processor", {"do_center_crop": False}),
    ],
)
def test_settings_that_we_do_not_compute_are_refused(llava, tmp_path, file, section, setting):
    path = shutil.copytree(llava(), tmp_path / "model") / file
    content = json.loads(path.read_text())
    content.get(section, content).update(setting)
    path.write_text(json.dumps(content))
    with pytest.raises(CheckpointError, match=f"{path}.*{next(iter(setting))} is"):
        describe(str(path.parent))
