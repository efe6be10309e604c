"""register_resize_hook on other people's models, against their own resizing on one process."""

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torchtune.models.llama3_2_vision import llama3_2_vision_encoder

import dtensor_ext
from benchmarks.traffic import Traffic
from dtensor_ext import register_resize_hook, resize_position_table
from tests.dtensor_ext.harness import (
    all_placements,
    assert_matches,
    distribute,
    fsdp_tp,
    has_windows,
    on_mesh,
)

TORCHTUNE_TABLES = ("*token_positional_embedding", "*tile_pos_embed.embedding")


def load_counting(model, state):
    with Traffic() as traffic:
        model.load_state_dict(state)
    return traffic


def sharded_like(model, state):
    """As a distributed checkpoint gives it: the stored sizes, in the model's placements."""
    own = model.state_dict()
    return {k: distribute(v, own[k].device_mesh, own[k].placements) for k, v in state.items()}


def torchtune_encoder(tile_size, tiles):
    sizes = {"clip_embed_dim": 40, "decoder_embed_dim": 8, "num_heads": 2, "patch_size": 2}
    layers = {"clip_num_layers": 1, "clip_hidden_states": [0], "num_layers_projection": 1}
    return llama3_2_vision_encoder(**sizes, **layers, tile_size=tile_size, max_num_tiles=tiles)


def resize_torchtunes_encoder(mesh):
    dtensor_ext.uninstall()  # the hook stands on its own
    stored = {key: torch.randn_like(v) for key, v in torchtune_encoder(8, 4).state_dict().items()}
    expected, model = torchtune_encoder(14, 3), torchtune_encoder(14, 3)
    expected.load_state_dict(stored)
    fully_shard(model, mesh=mesh)
    state = sharded_like(model, stored)

    hook = register_resize_hook(model, *TORCHTUNE_TABLES, align_corners=True)
    ours = load_counting(model, state)
    for name, parameter in model.named_parameters():
        assert parameter.placements[-1] == Shard(0)
        assert_matches(parameter, expected.get_parameter(name), exact=True)
    assert ours.kinds == {"all_to_all_single"}
    assert all(state[key].shape == stored[key].shape for key in state)

    hook.remove()
    theirs = load_counting(model, state)
    assert "all_gather_into_tensor" in theirs.kinds
    return ours.received, theirs.received


@pytest.mark.parametrize("shape", [(3,), (2, 2)], ids=["FSDP", "HSDP"])
def test_torchtunes_sharded_encoder_gets_the_bits_of_its_own_hook_with_no_gather(ranks, shape):
    ours, theirs = map(sum, zip(*on_mesh(ranks, shape, resize_torchtunes_encoder), strict=True))
    assert 0 < ours < theirs


def vit(image_size):
    from transformers import ViTConfig, ViTModel

    sizes = {"hidden_size": 24, "intermediate_size": 8, "num_attention_heads": 2, "patch_size": 4}
    return ViTModel(ViTConfig(**sizes, num_hidden_layers=1, image_size=image_size)).eval()


@torch.no_grad()
def resize_a_vit(mesh):
    original, model = vit(16), fully_shard(vit(28), mesh=mesh)
    register_resize_hook(model, "*position_embeddings", mode="bicubic", align_corners=False)
    traffic = load_counting(model, sharded_like(model, original.state_dict()))
    assert traffic.kinds == {"all_to_all_single"}
    assert model.embeddings.position_embeddings.placements == (Shard(0),)
    pixels = torch.randn(2, 3, 28, 28)
    expected = original(pixels, interpolate_pos_encoding=True).last_hidden_state
    assert torch.equal(model(pixels).last_hidden_state, expected)


def test_a_sharded_vit_computes_what_transformers_own_interpolation_does(ranks):
    on_mesh(ranks, (3,), resize_a_vit, windows=False)


def resize_under_fsdp_and_tp(mesh):
    stored = torch.randn(16, 6)
    model = parallelize_module(nn.Embedding(49, 6), mesh["tp"], ColwiseParallel())
    register_resize_hook(model, "weight", prefix_tokens=0)
    expected = resize_position_table(stored, (7, 7), prefix_tokens=0)
    for placements in [(Shard(1),), (Shard(0), Shard(1))]:
        if len(placements) == 2:
            fully_shard(model, mesh=mesh["dp"])
        model.load_state_dict(sharded_like(model, {"weight": stored}))
        assert model.weight.placements == placements
        assert_matches(model.weight, expected, exact=True)


def test_a_table_under_tp_and_then_fsdp_keeps_its_placements(ranks):
    on_mesh(ranks, (2, 2), resize_under_fsdp_and_tp, windows=False)


def holding(table):
    return nn.ParameterDict({"table": table})


def resize_between_placements(mesh):
    options = {"prefix_tokens": 2, "grid": (3, 4), "new_grid": (6, 2)}
    targets = [p for p in all_placements(mesh, 2) if not any(each.is_partial() for each in p)]
    # Whole vectors and leftovers, leftovers alone, and fewer channels than ranks.
    for width, placements in zip([37, 64, 5, 2] * 3, targets, strict=False):
        stored = torch.randn(14, width)
        expected = resize_position_table(stored, **options)
        for source in [None, placements, fsdp_tp()]:
            model = holding(distribute(torch.zeros_like(expected), mesh, placements))
            register_resize_hook(model, "table", **options)
            table = stored if source is None else distribute(stored, mesh, source)
            traffic = load_counting(model, {"table": table})
            assert_matches(model.table, expected, exact=True)
            assert traffic.kinds <= {"all_to_all_single"}
    assert has_windows()


def test_any_stored_placement_ends_in_any_other_with_the_bits_of_one_process(ranks):
    on_mesh(ranks, (2, 2), resize_between_placements)


def assign_to_meta(mesh):
    stored = torch.randn(17, 8).bfloat16()
    model = holding(torch.empty(26, 8, device="meta"))
    register_resize_hook(model, "table")
    model.load_state_dict({"table": distribute(stored, mesh, [Shard(0)] * 2)}, assign=True)
    assert model.table.placements == (Shard(0),) * 2
    assert_matches(model.table, resize_position_table(stored, (5, 5)), exact=True)

    with pytest.raises(ValueError, match=r"Cannot resize table .* It is on DeviceMesh"):
        model.load_state_dict({"table": distribute(stored, mesh["tp"], [Replicate()])})


def test_a_meta_module_is_assigned_the_state_dicts_placements_and_keeps_its_mesh(ranks):
    on_mesh(ranks, (2, 2), assign_to_meta, windows=False)


def test_a_plain_module_loads_a_table_that_another_hook_renames_or_none_at_all():
    def rename(module, state, prefix, *_):
        if "old" in state:
            state["table"] = state.pop("old")

    model, stored = holding(torch.zeros(1, 26, 4)), torch.randn(1, 10, 4)
    model.register_load_state_dict_pre_hook(rename)
    register_resize_hook(model, "table")
    model.load_state_dict({"old": stored})
    assert torch.equal(model.table, resize_position_table(stored, (5, 5)))
    assert model.load_state_dict({}, strict=False).missing_keys == ["table"]


@pytest.mark.parametrize(
    ("names", "stored", "message"),
    [
        ((), (17, 4), "Name at least one"),
        (("tabel",), (17, 4), "no parameter or buffer 'tabel'"),
        (("table",), (18, 4), r"table from \[18, 4\] to \[26, 4\].*not a 4 x 4 grid"),
        (("table",), (17, 5), "Only a table's grid"),
        (("table",), (1, 17, 4), "Only a table's grid"),
    ],
)
def test_bad_input_is_named(names, stored, message):
    model = holding(torch.zeros(26, 4))
    with pytest.raises(ValueError, match=message):
        register_resize_hook(model, *names)
        model.load_state_dict({"table": torch.zeros(stored)})
