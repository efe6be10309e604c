"""Stock torchtune is the oracle."""

import pytest
import torch
from torchtune.models.llama3_2_vision import llama3_2_vision_decoder, llama3_2_vision_encoder
from torchtune.models.llama3_2_vision._convert_weights import (
    llama3_vision_hf_to_tune,
    llama3_vision_meta_to_tune,
)
from torchtune.modules.model_fusion import DeepFusionModel
from torchtune.training import FullModelTorchTuneCheckpointer

from checkpoint.errors import CheckpointError
from checkpoint.open import describe
from tests.checkpoint.weights import assert_same_bits, converted, safetensors_in
from tests.support.tiny import ratios
from tiletune.models.mllama.runtimes import compatibility_notice


@pytest.fixture
def source(tiny):
    text = {"num_hidden_layers": 6, "cross_attention_layers": [1, 4]}
    return tiny(text=text, vision={"intermediate_size": 64})


def stock_model(tile_size=28):
    encoder = llama3_2_vision_encoder(
        patch_size=14,
        num_heads=4,
        clip_embed_dim=16,
        clip_num_layers=3,
        clip_hidden_states=[0, 2],
        num_layers_projection=1,
        decoder_embed_dim=32,
        tile_size=tile_size,
    )
    decoder = llama3_2_vision_decoder(
        vocab_size=512,
        num_layers=4,
        fusion_interval=2,
        num_special_tokens=8,
        num_heads=4,
        num_kv_heads=2,
        embed_dim=32,
        max_seq_len=64,
        encoder_max_seq_len=64,
        intermediate_dim=56,
    )
    return DeepFusionModel(decoder, encoder)


def test_we_write_what_torchtunes_own_converters_give(source, tmp_path):
    ours = torch.load(converted(source, tmp_path / "tune", "torchtune") / "model.pt")
    from_hf = llama3_vision_hf_to_tune(
        safetensors_in(source),
        num_heads=4,
        num_kv_heads=2,
        dim=32,
        vocab_size=512,
        cross_attention_layers=[1, 4],
        encoder_dim=16,
        tile_size=28,
        supported_aspect_ratios=ratios(4),
    )
    assert_same_bits(ours, from_hf)


def test_torchtunes_converter_reads_our_meta_file(source, tmp_path):
    ours = torch.load(converted(source, tmp_path / "tune", "torchtune") / "model.pt")
    meta = torch.load(converted(source, tmp_path / "meta", "meta") / "consolidated.00.pth")
    assert_same_bits(llama3_vision_meta_to_tune(meta), ours)


@pytest.mark.parametrize("tile_size", [28, 42])
def test_torchtune_loads_what_we_write_and_we_what_it_writes(source, tmp_path, tile_size):
    folder = converted(source, tmp_path / "tune", "torchtune")
    assert compatibility_notice(describe(str(folder)).spec, "torchtune") is None
    checkpointer = FullModelTorchTuneCheckpointer(
        str(folder), ["model.pt"], "LLAMA3_VISION", str(tmp_path / "run")
    )
    model = stock_model(tile_size)  # resizes as it loads, and copies our settings unchanged
    model.load_state_dict(checkpointer.load_checkpoint()["model"], strict=True)
    checkpointer.save_checkpoint({"model": model.state_dict()}, epoch=0)

    saved = tmp_path / "run" / "epoch_0"
    assert describe(str(saved)).spec.vision.tile_size == tile_size
    again = converted(converted(saved, tmp_path / "dcp", "dcp"), tmp_path / "again", "torchtune")
    assert_same_bits(torch.load(again / "model.pt"), model.state_dict())


def test_a_bare_state_dict_of_another_size_needs_a_config(source, tmp_path):
    torch.save(stock_model().state_dict(), tmp_path / "weights.bin")
    with pytest.raises(CheckpointError, match=r"Put the model's config\.json beside it"):
        describe(str(tmp_path))
    (tmp_path / "config.json").write_bytes((source / "config.json").read_bytes())
    description = describe(str(tmp_path))
    assert (description.format, description.spec.numerics) == ("torchtune", "meta")


def test_a_model_that_the_owner_cannot_build_is_announced(tiny):
    spec = describe(str(tiny(text={"cross_attention_layers": [1, 2, 3]}, max_tiles=2))).spec
    assert "text.cross_layers, vision.intermediate_size." in compatibility_notice(spec, "torchtune")
    assert "vision.max_tiles" in compatibility_notice(spec, "meta")
