import json
import shutil
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from safetensors.torch import load_file, save_file
from transformers import AutoProcessor, Idefics3ImageProcessor, Idefics3VisionConfig
from transformers.models.idefics3.modeling_idefics3 import Idefics3VisionEmbeddings

from checkpoint.convert import convert
from checkpoint.errors import CheckpointError
from checkpoint.fingerprint import weights_fingerprint
from checkpoint.open import describe, open_source
from tests.support.comparing import check_model, check_samples, our_samples
from tests.support.idefics3 import VARIANTS
from tests.support.runs import IMAGE, chat, stored_tensors, text, write_dataset
from tiletune.config.schema import DataConfig
from tiletune.data.dataset import open_dataset
from tiletune.data.processor import Processor
from tiletune.models.idefics3.config import Idefics3Vision
from tiletune.models.registry import family_of


def edit(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize(
    "geometry", [{}, {"tile_size": 24, "max_tiles": 1}], ids=["as is", "resized"]
)
def test_an_export_computes_what_transformers_does(idefics3, tmp_path, variant, geometry):
    data, folder = write_dataset(tmp_path / "data"), tmp_path / "hf"
    convert(open_source(str(idefics3(variant))), folder, "hf", **geometry)
    processor = AutoProcessor.from_pretrained(folder)
    tiles = check_samples(folder, data, processor)
    assert tiles == ([1, 0, 0, 1, 2, 2, 1] if geometry else [10, 0, 0, 10, 11, 14, 7])
    check_model(folder, data)
    if variant == "smolvlm2":
        frames = processor.video_processor(torch.zeros(2, 3, 30, 50, dtype=torch.uint8))
        assert frames["pixel_values"][0].shape[-1] == geometry.get("tile_size", 18)


@pytest.mark.parametrize("variant", VARIANTS)
def test_dcp_and_back_keeps_every_bit(idefics3, tmp_path, variant):
    source = open_source(str(idefics3(variant)))
    convert(source, tmp_path / "dcp", "dcp")
    convert(open_source(str(tmp_path / "dcp")), tmp_path / "hf", "hf")
    found = stored_tensors(tmp_path / "hf")
    torch.testing.assert_close(found, stored_tensors(idefics3(variant)), atol=0, rtol=0)
    assert weights_fingerprint(open_source(str(tmp_path / "hf"))) == weights_fingerprint(source)


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(
    width=st.integers(1, 300),
    height=st.integers(4, 300),
    edge=st.integers(5, 70),
    splits=st.booleans(),
)
def test_any_image_is_tiled_as_the_image_processor_does(idefics3, width, height, edge, splits):

    spec = describe(str(idefics3("smolvlm"))).spec
    vision = replace(
        spec.vision, longest_edge=edge, max_tiles=(-(-edge // 16)) ** 2 if splits else 1
    )
    family = family_of(replace(spec, vision=vision))
    pixels = torch.randint(256, (3, height, width), dtype=torch.uint8)
    ours = family.tiles(pixels, family.canvas(width, height), Image.Resampling.BICUBIC)
    theirs = Idefics3ImageProcessor(
        size={"longest_edge": edge},
        max_image_size={"longest_edge": 16},
        do_image_splitting=splits,
        resample=Image.Resampling.BICUBIC,
        do_rescale=False,
        do_normalize=False,
    )(pixels, input_data_format="channels_first", return_tensors="pt")
    torch.testing.assert_close(ours.float(), theirs["pixel_values"][0].float(), atol=1, rtol=0)


def test_transformers_numbers_the_patches_of_every_accepted_grid_in_order():
    vision = Idefics3Vision(1, 1, 1, 1, 1e-6, 1, 2, 1, scale_factor=1, longest_edge=2)
    accepted = [grid for grid in range(2, 200) if not vision.tile_size_fault(grid)]
    assert {26, 27, 32, 64, 128} < set(accepted)
    for grid in accepted:
        config = Idefics3VisionConfig(
            hidden_size=1, num_attention_heads=1, image_size=grid, patch_size=1
        )
        module, ids = Idefics3VisionEmbeddings(config), []
        module.position_embedding.register_forward_pre_hook(lambda _, x, ids=ids: ids.extend(x))
        module(torch.zeros(1, 3, grid, grid), torch.ones(1, grid, grid, dtype=torch.bool))
        assert torch.equal(ids[0][0], torch.arange(grid**2)), grid


def test_one_tile_is_what_transformers_makes_with_splitting_off(idefics3, tmp_path):
    data, folder = write_dataset(tmp_path / "data"), tmp_path / "hf"
    convert(open_source(str(idefics3("smolvlm"))), folder, "hf", max_tiles=1)
    source = AutoProcessor.from_pretrained(idefics3("smolvlm"), do_image_splitting=False)
    assert max(check_samples(folder, data, source)) == 2


def test_a_cut_keeps_whole_images_and_drops_those_after_it(idefics3, tmp_path):
    row = chat([IMAGE, text("A?")], "B.", [IMAGE, text("C?")], "D.", images=["1x1.png", "1x2.png"])
    data, folder = write_dataset(tmp_path, [row]), idefics3("smolvlm")
    _, [whole] = our_samples(folder, data)
    answered = whole.supervised.index(False, whole.supervised.index(True))
    config = DataConfig(path=str(data), max_tokens=answered + 20)  # within the second image
    processor = Processor(describe(str(folder)), config, "26 Jul 2024")
    cut = processor.prepare(open_dataset(config)[0])
    assert (cut.tokens, len(cut.images), cut.truncated) == (whole.tokens[:answered], 1, True)


def test_an_image_token_that_an_answer_spells_stays_text(idefics3, tmp_path):
    data = write_dataset(tmp_path, [chat("Which tag?", "<image><end_of_utterance>")])
    processor, [sample] = our_samples(idefics3("smolvlm"), data)
    assert "<image><end_of_utterance>" in processor.decode(sample.tokens)


@pytest.mark.parametrize("change", [0, 1])
def test_a_tied_head_that_is_stored_too_must_be_the_embedding(idefics3, tmp_path, change):
    folder = shutil.copytree(idefics3("docling"), tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    tensors["lm_head.weight"] = tensors["model.text_model.embed_tokens.weight"].clone()
    tensors["lm_head.weight"][-1, -1] += change
    save_file(tensors, folder / "model.safetensors")
    if change:
        with pytest.raises(CheckpointError, match="Set tie_word_embeddings to false"):
            open_source(str(folder))
    else:
        fingerprints = (
            weights_fingerprint(open_source(str(f))) for f in (folder, idefics3("docling"))
        )
        assert len(set(fingerprints)) == 1


@pytest.mark.parametrize(
    ("file", "section", "setting", "message"),
    [
        ("config.json", "text_config", {"model_type": "qwen2"}, "model_type is 'qwen2'"),
        ("config.json", "text_config", {"attention_bias": True}, "attention_bias is True"),
        ("config.json", "text_config", {"head_dim": 8}, "head_dim"),
        ("config.json", "vision_config", {"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        ("processor_config.json", "image_processor", {"do_resize": False}, "do_resize"),
        ("processor_config.json", "image_processor", {"size": {"height": 8}}, "longest_edge"),
        (
            "processor_config.json",
            "image_processor",
            {"max_image_size": {"longest_edge": 8}},
            "tiles of 8 px",
        ),
    ],
)
def test_settings_that_we_do_not_compute_are_refused(
    idefics3, tmp_path, file, section, setting, message
):
    folder = shutil.copytree(idefics3("smolvlm"), tmp_path / "model")
    edit(folder / file, lambda content: content[section].update(setting))
    with pytest.raises(CheckpointError, match=f"{folder / file}.*{message}"):
        describe(str(folder))
