import json
import shutil

import pytest
import torch
from PIL import Image
from safetensors.torch import save_file
from transformers import AutoConfig, AutoProcessor, MllamaForConditionalGeneration

from checkpoint.fingerprint import weights_fingerprint
from checkpoint.formats.hf import folder as hf
from checkpoint.open import describe, open_source
from tests.checkpoint.weights import assert_same_bits, converted, edit_json, safetensors_in
from tests.support.tiny import PHOTOS
from tiletune.models.mllama.runtimes import numerics_notice

TILED = "vision_model.gated_positional_embedding.tile_embedding.weight"


def with_weights(source, folder, tensors, name="model.safetensors"):
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("model*"))
    (save_file if name.endswith("safetensors") else torch.save)(tensors, folder / name)
    return folder


@pytest.mark.parametrize(
    ("options", "layout"),
    [
        ({}, "grid"),
        ({"grid": False}, "rows"),
        ({"dtype": torch.bfloat16, "shard_size": "40KB"}, "grid"),
    ],
)
def test_an_export_equals_its_source_bit_for_bit(tiny, tmp_path, options, layout):
    source = tiny(**options)
    assert open_source(str(source)).description.spec.vision.table_layout == layout
    export = converted(source, tmp_path / "out", "hf")
    assert_same_bits(safetensors_in(export), safetensors_in(source))


@pytest.mark.parametrize(("row", "value"), [(0, -0.0), (0, 1.0), (8, 1.0)])
def test_one_value_that_fits_no_grid_survives(tiny, tmp_path, row, value):
    tensors = safetensors_in(tiny())
    tensors[TILED][row, 17] = value
    source = with_weights(tiny(), tmp_path / "source", tensors)
    assert_same_bits(safetensors_in(converted(source, tmp_path / "out", "hf")), tensors)


def test_each_tensor_keeps_its_own_dtype(tiny, tmp_path):
    tensors = {k: v if "norm" in k else v.half() for k, v in safetensors_in(tiny()).items()}
    source = with_weights(tiny(), tmp_path / "source", tensors)
    for format in ("meta", "torchtune", "dcp", "hf"):
        source = converted(source, tmp_path / format, format)
    assert_same_bits(safetensors_in(source), tensors)


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_newer_keys_are_read_and_released_keys_written(tiny, tmp_path, name):
    state = MllamaForConditionalGeneration.from_pretrained(tiny()).state_dict()
    assert "lm_head.weight" in state
    source = with_weights(tiny(), tmp_path / "source", state, name)
    export = converted(source, tmp_path / "out", "hf")
    assert_same_bits(safetensors_in(export), safetensors_in(tiny()))


@pytest.mark.parametrize(("grid", "max_tiles"), [(True, 6), (False, 2)])
def test_transformers_generates_from_a_resized_export(tiny, tmp_path, monkeypatch, grid, max_tiles):
    monkeypatch.setattr(hf, "SHARD_BYTES", 100_000)
    export = converted(tiny(grid=grid), tmp_path / "out", "hf", tile_size=42, max_tiles=max_tiles)
    assert len(list(export.glob("*.safetensors"))) > 2
    model, report = MllamaForConditionalGeneration.from_pretrained(export, output_loading_info=True)
    assert not any(report.values())

    # The source has one. With it, the processor of transformers 4.45 to 4.51 does not load.
    assert not (export / "processor_config.json").exists()
    processor = AutoProcessor.from_pretrained(export)
    inputs = processor(Image.open(PHOTOS[0]), "<|image|>Who?", return_tensors="pt")
    assert inputs.pixel_values.shape == (1, 1, max_tiles, 3, 42, 42)
    assert processor.image_processor.image_mean[0] == 0.48145466
    tokens = model.generate(**inputs, min_new_tokens=2, max_new_tokens=2)
    assert tokens.shape[1] == inputs.input_ids.shape[1] + 2


@pytest.mark.parametrize("rope", [None, {"rope_type": "default", "rope_theta": 1234.0}])
def test_either_rope_spelling_of_an_export_is_enough(tiny, tmp_path, rope):
    source = tiny(text={"rope_parameters": rope}) if rope else tiny()
    expected = AutoConfig.from_pretrained(source).text_config.rope_parameters
    config = json.loads((converted(source, tmp_path / "out", "hf") / "config.json").read_text())
    for dropped in ([], ["rope_parameters"], ["rope_scaling", "rope_theta"]):
        text = {key: value for key, value in config["text_config"].items() if key not in dropped}
        (tmp_path / "config.json").write_text(json.dumps(config | {"text_config": text}))
        assert AutoConfig.from_pretrained(tmp_path).text_config.rope_parameters == expected
        assert describe(str(tmp_path)).spec == describe(str(source)).spec


def test_a_sparse_config_takes_the_defaults_of_transformers(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "mllama"}')
    AutoConfig.from_pretrained(tmp_path).save_pretrained(tmp_path / "full")
    assert "hidden_size" in (tmp_path / "full" / "config.json").read_text()
    assert describe(str(tmp_path)).spec == describe(str(tmp_path / "full")).spec


@pytest.mark.parametrize("numerics", ["transformers", "meta"])
def test_every_format_records_the_numerics_and_keeps_the_taps(tiny, tmp_path, numerics):
    for format in ("hf", "meta", "torchtune", "dcp"):
        export = converted(tiny(), tmp_path / format, format, numerics=numerics)
        spec = describe(str(export)).spec
        assert (spec.numerics, spec.vision.taps) == (numerics, (0, 2))
        agrees = format == "dcp" or (format, numerics) in {("hf", "transformers"), ("meta", "meta")}
        assert (numerics_notice(spec, format) is None) == agrees


def test_a_chain_through_every_format_is_bit_exact(tiny, tmp_path):
    folder = source = tiny(dtype=torch.bfloat16, shard_size="40KB")
    fingerprint = weights_fingerprint(open_source(str(source)))
    for format in ("meta", "torchtune", "dcp", "hf"):
        folder = converted(folder, tmp_path / format, format)
        opened = open_source(str(folder))
        assert (opened.description.format, weights_fingerprint(opened)) == (format, fingerprint)
    assert_same_bits(safetensors_in(folder), safetensors_in(source))
    for name in ("tokenizer.json", "chat_template.jinja", "generation_config.json"):
        assert (folder / name).read_bytes() == (source / name).read_bytes()


def test_the_fingerprint_sees_one_trained_tensor_and_one_changed_setting(tiny, tmp_path):
    tensors = safetensors_in(tiny())
    tensors["language_model.model.layers.1.mlp.up_proj.weight"] *= 1.001
    trained = with_weights(tiny(), tmp_path / "trained", tensors)
    retuned = shutil.copytree(tiny(), tmp_path / "retuned")
    edit_json(retuned / "config.json", lambda c: c["text_config"].update(rms_norm_eps=1e-6))
    assert len({weights_fingerprint(open_source(str(f))) for f in (tiny(), trained, retuned)}) == 3


def test_any_placement_of_cross_layers_converts(tiny, tmp_path):
    folder = source = tiny(text={"cross_attention_layers": [1, 2, 3]}, max_tiles=2)
    for format in ("meta", "torchtune", "hf"):
        folder = converted(folder, tmp_path / format, format)
    assert_same_bits(safetensors_in(folder), safetensors_in(source))
    assert describe(str(folder)).spec == describe(str(source)).spec


def test_a_run_folder_means_its_export_or_else_its_newest_step(tiny, tmp_path):
    for step in (9, 10):
        converted(tiny(), tmp_path / "checkpoints" / f"step-{step}", "dcp")
    (tmp_path / "checkpoints" / ".step-11.partial").mkdir()
    assert describe(str(tmp_path)).folder.name == "step-10"
    converted(tiny(), tmp_path / "final", "hf")
    assert describe(str(tmp_path)).folder.name == "final"
    shutil.copytree(tiny(), tmp_path, dirs_exist_ok=True)
    assert describe(str(tmp_path)).folder == tmp_path  # weights of its own come first
