"""Each fault gets a message that names the file or key."""

import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from checkpoint.errors import CheckpointError
from checkpoint.load import load_weights
from checkpoint.open import describe, open_source
from checkpoint.verify import verify
from tests.checkpoint.weights import converted, edit_json, safetensors_in
from tiletune.models.mllama.keys import LOCAL_TABLE

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:0123\nsize 5000000000\n"
HEAD = "language_model.lm_head.weight"
WEIGHTS = {"hf": "model.safetensors", "meta": "consolidated.00.pth", "torchtune": "model.pt"}


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny(), tmp_path / "copy")


def refusal(call, *args, **options):
    with pytest.raises(CheckpointError) as caught:
        call(*args, **options)
    return str(caught.value)


@pytest.mark.parametrize("format", WEIGHTS)
def test_a_damaged_weight_file(tiny, tmp_path, format):
    path = converted(tiny(), tmp_path / "out", format) / WEIGHTS[format]
    whole = path.read_bytes()
    for content, cause in (
        (whole[:-30], "is truncated"),
        (whole[:100], "is truncated"),
        (POINTER, "is a Git LFS pointer"),
        (b"<html>Access denied</html>", "is not a"),
        (b"", "is "),
    ):
        path.write_bytes(content)
        assert f"{path} {cause}" in refusal(open_source, str(path.parent))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda t: t.pop(HEAD), f"lacks tensor {HEAD}"),
        (lambda t: t.update(extra=torch.ones(1)), "unknown tensor extra"),
        (lambda t: t.update({HEAD: t[HEAD][1:]}), "shape [511, 32], but config.json implies [512"),
        (lambda t: t.update({HEAD: t[HEAD].to(torch.int8)}), "is I8. Use the unquantized"),
    ],
)
def test_a_wrong_tensor(folder, edit, message):
    tensors = {key: tensor.clone() for key, tensor in safetensors_in(folder).items()}
    edit(tensors)
    save_file(tensors, folder / "model.safetensors")
    assert message in refusal(open_source, str(folder))


@pytest.mark.parametrize(
    ("section", "change", "message"),
    [
        (None, {"model_type": "llama"}, "type 'llama'"),
        (None, {"quantization_config": {"bits": 4}}, "quantized"),
        ("text_config", {"hidden_act": "relu"}, "hidden_act is 'relu'"),
        ("text_config", {"hidden_size": "32"}, "hidden_size is '32'"),
        ("text_config", {"num_attention_heads": 5}, "heads do not divide"),
        ("text_config", {"rope_scaling": {"rope_type": "yarn"}}, "rope_type is 'yarn'"),
        ("vision_config", {"max_num_tiles": 2}, "supported_aspect_ratios"),
        ("vision_config", {"intermediate_layers_indices": [0, 3]}, "tap"),
        ("vision_config", {"image_size": 56}, "gated_positional_embedding.embedding in"),
    ],
)
def test_a_wrong_config(folder, section, change, message):
    edit_json(folder / "config.json", lambda config: config.get(section, config).update(change))
    found = refusal(open_source, str(folder))
    assert message in found
    assert "config.json" in found


def test_wrong_meta_settings(tiny, tmp_path):
    folder = converted(tiny(), tmp_path / "out", "meta")
    edit_json(folder / "tiletune.json", lambda sidecar: sidecar["spec"].pop("text"))
    assert "tiletune.json is not usable: 'text' is missing" in refusal(describe, str(folder))
    edit_json(folder / "tiletune.json", lambda sidecar: sidecar.update(version=2))
    assert "Upgrade tiletune" in refusal(describe, str(folder))
    (folder / "tiletune.json").unlink()
    assert "the model that params.json describes" in refusal(open_source, str(folder))
    edit_json(folder / "params.json", lambda params: params.pop("dim"))
    assert "params.json is not usable: 'dim' is missing" in refusal(describe, str(folder))
    edit_json(folder / "params.json", lambda params: params.pop("vision_chunk_size"))
    assert "text-only" in refusal(describe, str(folder))


def test_missing_files(tiny, tmp_path):
    folder = shutil.copytree(tiny(dtype=torch.bfloat16, shard_size="40KB"), tmp_path / "copy")
    shards = sorted(folder.glob("*.safetensors"))
    shards[1].unlink()
    assert f"{shards[1]} is missing" in refusal(open_source, str(folder))
    (folder / "model.safetensors.index.json").unlink()
    assert "nor model.safetensors.index.json" in refusal(open_source, str(folder))
    (folder / "tokenizer.json").write_bytes(POINTER)
    assert "tokenizer.json is a Git LFS pointer" in refusal(describe, str(folder))
    (folder / "config.json").unlink()
    assert "config.json is missing" in refusal(describe, str(folder))
    assert "holds no checkpoint" in refusal(describe, str(tmp_path))
    assert "is a file" in refusal(describe, str(shards[0]))


@pytest.mark.parametrize("location", ["", "lama", "./a/b", "/no/such", "a/b/c", "models/lama"])
def test_a_mistyped_path_never_asks_the_hub(tmp_path, monkeypatch, location):
    (tmp_path / "models").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("checkpoint.open.download", lambda *_, **__: pytest.fail("asked the hub"))
    assert f"{location!r} does not exist" in refusal(describe, location)


class Marker:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_a_pickle_that_holds_more_than_data_is_not_run(tmp_path):
    torch.save({"encoder.clip.x": Marker(tmp_path / "ran")}, tmp_path / "model.pt")
    assert "objects other than tensors" in refusal(describe, str(tmp_path))
    assert not (tmp_path / "ran").exists()


def test_a_file_that_shrinks_after_it_was_opened(folder):
    source = open_source(str(folder))
    os.truncate(folder / "model.safetensors", 100)
    assert "is truncated" in refusal(source.read, "projector.bias", (slice(0, 32),))


def test_targets_of_another_model(tiny):
    source = open_source(str(tiny()))
    spec = source.description.spec
    wider = replace(spec, text=replace(spec.text, hidden_size=64))
    for model, targets, message in (
        (spec, {LOCAL_TABLE: torch.empty(10, 16)}, f"no {LOCAL_TABLE} of shape [10, 16]"),
        (wider, {"projector.bias": torch.empty(64)}, "no projector.bias of shape [64]"),
        (spec, {"projector.bias": torch.empty(32, device="meta")}, "on the meta device"),
        (spec.with_tables("rows"), {}, "no encoder.positions.tiled of shape [9, 4, 5, 16]"),
    ):
        assert message in refusal(load_weights, source, model, targets)


def test_values_that_float16_cannot_hold(folder, tmp_path):
    tensors = {key: tensor.clone() for key, tensor in safetensors_in(folder).items()}
    tensors[HEAD][3, 3] = -1e5
    save_file(tensors, folder / "model.safetensors")
    message = refusal(converted, folder, tmp_path / "out", "hf", dtype=torch.float16)
    assert "decoder.output.weight has values too large for float16" in message


def test_a_disk_that_is_too_small(tiny, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert "Make room" in refusal(converted, tiny(), tmp_path / "out", "hf")
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("format", ["meta", "torchtune"])
def test_verify_finds_a_flipped_bit(tiny, tmp_path, format):
    folder = converted(tiny(), tmp_path / "out", format)
    source = open_source(str(folder))
    assert verify(source)
    region = source.segments["projector.bias"][0].copies[0]
    content = bytearray(region.path.read_bytes())
    content[region.offset] ^= 1
    region.path.write_bytes(content)
    assert f"{region.path} is damaged" in refusal(verify, source)


def test_verify_finds_nan_and_shards_of_different_saves(tiny, tmp_path):
    folder = converted(tiny(), tmp_path / "out", "meta", meta_shards=2)
    path = folder / "consolidated.01.pth"
    state = torch.load(path)
    state["text_model.norm.weight"] += 1
    torch.save(state, path)
    assert f"{path} does not match its sum" in refusal(verify, open_source(str(folder)))
    (folder / "checklist.chk").unlink()
    assert "decoder.norm.scale differs between" in refusal(verify, open_source(str(folder)))
    state["vision_model.vision_projection.bias"][2] = torch.nan
    torch.save(state, path)
    assert "projector.bias in" in refusal(verify, open_source(str(folder)))
