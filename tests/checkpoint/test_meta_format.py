"""Meta's reference model is the oracle."""

import json
import shutil
import subprocess
import zipfile

import pytest
import torch
import torch.distributed as dist
from PIL import Image
from torchtune.models.llama3_2_vision._convert_weights import (
    llama3_vision_meta_to_tune,
    llama3_vision_tune_to_meta,
)
from transformers import AutoProcessor, MllamaForConditionalGeneration

from checkpoint.errors import CheckpointError
from checkpoint.open import describe, open_source
from tests.checkpoint.weights import assert_same_bits, converted, edit_json, loaded, safetensors_in
from tests.support.meta_reference import meta_logits, meta_model
from tests.support.tiny import PHOTOS
from tiletune.models.mllama.keys import TILED_TABLE

TAPS = [1, 2]
EIGHT_WAY = {
    "text": {"num_attention_heads": 8, "num_key_value_heads": 8},
    "vision": {"attention_heads": 8},
}


def transformers_logits(folder):
    """With the taps one layer earlier and the image first, it computes Meta's function."""
    model = MllamaForConditionalGeneration.from_pretrained(folder)
    model.model.vision_model.intermediate_layers_indices = [tap - 1 for tap in TAPS]
    processor = AutoProcessor.from_pretrained(folder)
    photo = Image.open(PHOTOS[0]).resize((28, 84))
    inputs = processor(photo, "<|image|>A dog?", add_special_tokens=False, return_tensors="pt")
    assert inputs.aspect_ratio_ids.item() == 7
    with torch.no_grad():
        return (
            inputs.input_ids[0],
            (inputs.pixel_values[0, 0, :3], (3, 1)),
            model(**inputs).logits[0],
        )


@torch.no_grad()
def reference_logits(folder, tokens, image):
    with meta_model(folder) as model:
        return meta_logits(model, tokens, [image])


@torch.no_grad()
def rewrite_with_reference(folder):
    """Give every tensor new values, and save it as Meta's model holds it."""
    with meta_model(folder) as model:
        torch.manual_seed(0)
        for parameter in model.parameters():
            parameter.add_(0.05 * torch.randn(parameter.shape))
        state = model.state_dict() | {"text_model.rope.freqs": torch.ones(4)}
        torch.save(state, folder / f"consolidated.{dist.get_rank():02}.pth")


@pytest.mark.parametrize("shards", [1, 2])
def test_metas_model_loads_what_we_write_and_we_what_it_writes(tiny, ranks, tmp_path, shards):
    def assert_same_function(meta, hf):
        tokens, image, expected = transformers_logits(hf)
        logits = ranks(shards).run(reference_logits, meta, tokens, image)[0]
        torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)

    source = tiny(vision={"intermediate_layers_indices": TAPS})
    meta = converted(source, tmp_path / "meta", "meta", meta_shards=shards)
    assert_same_function(meta, source)
    ranks(shards).run(rewrite_with_reference, meta)
    assert_same_function(meta, converted(meta, tmp_path / "hf", "hf"))


def test_all_16_cells_survive_dcp(tiny, tmp_path):
    meta = converted(tiny(), tmp_path / "meta", "meta")
    assert not open_source(str(meta)).description.spec.vision.all_cells_known
    rewrite_with_reference(meta)
    assert open_source(str(meta)).description.spec.vision.all_cells_known
    back = converted(converted(meta, tmp_path / "dcp", "dcp"), tmp_path / "back", "meta")
    before, after = (torch.load(folder / "consolidated.00.pth") for folder in (meta, back))
    del before["text_model.rope.freqs"]
    assert before["vision_model.vision_encoder.gated_positional_embedding"].all()
    assert_same_bits(after, before)


def test_eight_shards_are_valid_archives_and_come_back_whole(tiny, tmp_path):
    source = tiny(**EIGHT_WAY)
    meta = converted(source, tmp_path / "meta", "meta", meta_shards=8)
    for path in meta.glob("*.pth"):
        assert zipfile.ZipFile(path).testzip() is None
        assert torch.load(path)["text_model.learnable_embedding.weight"].shape == (1, 32)
    if shutil.which("md5sum"):
        sums = subprocess.check_output(["md5sum", "-c", "checklist.chk"], cwd=meta, text=True)
        assert sums.count(": OK") == 9
    back = converted(meta, tmp_path / "hf", "hf")
    assert_same_bits(safetensors_in(back), safetensors_in(source))

    for number in (3, 7):
        moved = (meta / f"consolidated.0{number}.pth").rename(tmp_path / "aside")
        with pytest.raises(CheckpointError, match=f"consolidated.0{number}.pth is missing"):
            open_source(str(meta))
        moved.rename(meta / f"consolidated.0{number}.pth")


def test_views_and_transposed_storage_are_read_as_torch_reads_them(tiny, tmp_path):
    meta = converted(tiny(), tmp_path / "meta", "meta")
    state = torch.load(meta / "consolidated.00.pth")
    (meta / "consolidated.00.pth").unlink()
    for index, (key, tensor) in enumerate(state.items()):
        inside = torch.cat([-tensor, tensor], dim=-1)[..., tensor.shape[-1] :]
        state[key] = inside if index % 2 else tensor.transpose(0, -1).contiguous().transpose(0, -1)
    torch.save(state, meta / "consolidated.pth")  # the name in a hub repository's original/
    assert_same_bits(loaded(meta), loaded(tiny()))


def test_the_tables_state_the_tile_size_when_the_settings_are_stale(tiny, tmp_path):
    meta = converted(tiny(), tmp_path / "meta", "meta")
    edit_json(meta / "tiletune.json", lambda c: c["spec"]["vision"].update(tile_size=56))
    description = describe(str(meta))
    assert description.spec.vision.tile_size == 28
    assert description.assets.image_settings()["size"] == {"height": 28, "width": 28}


def test_rows_that_disagree_need_permission_to_be_averaged(tiny, tmp_path):
    source = tiny(grid=False)
    with pytest.raises(CheckpointError, match="--average-rows"):
        converted(source, tmp_path / "meta", "meta")
    assert not any(tmp_path.iterdir())

    grid = loaded(converted(source, tmp_path / "meta", "meta", average_rows=True))[TILED_TABLE]
    rows = loaded(source)[TILED_TABLE]
    ratios = json.loads((source / "config.json").read_text())["vision_config"]
    total, copies = torch.zeros_like(grid), torch.zeros(4, 4, 1, 1)
    for row, (height, width) in zip(rows[1:], ratios["supported_aspect_ratios"], strict=True):
        total[:height, :width] += row[: height * width].unflatten(0, (height, width))
        copies[:height, :width] += 1
    torch.testing.assert_close(grid, total / copies.clamp(min=1))


def test_the_file_that_torchtunes_meta_checkpointer_writes_opens(tiny, tmp_path):
    regular = tiny(text={"num_hidden_layers": 6, "cross_attention_layers": [1, 4]})
    source = converted(regular, tmp_path / "meta", "meta")
    saved = shutil.copytree(source, tmp_path / "saved", ignore=shutil.ignore_patterns("*.pth"))
    state = llama3_vision_tune_to_meta(
        llama3_vision_meta_to_tune(torch.load(source / "consolidated.00.pth"))
    )
    torch.save(state, saved / "model-00001-of-00001.bin")
    assert describe(str(saved)).format == "meta"
    assert_same_bits(loaded(saved), loaded(source))
