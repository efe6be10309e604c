import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torch.distributed.tensor import Partial, Shard

import dtensor_ext
from dtensor_ext import resize_position_table
from tests.dtensor_ext.harness import (
    MESHES,
    assert_matches,
    conform,
    distribute,
    fsdp_tp,
    on_mesh,
    placements_for,
    randn,
)

CASES = [
    ((26, 37), (8, 8), {"align_corners": True}),
    (
        (1, 14, 5),
        (2, 7),
        {"prefix_tokens": 2, "grid": (4, 3), "mode": "bicubic", "antialias": True},
    ),
    ((4, 2), (70, 70), {"prefix_tokens": 0}),
]


def test_a_plain_table_is_its_prefix_and_an_interpolated_image():
    table = torch.randn(2 + 3 * 4, 5)
    image = table[2:].t().reshape(1, 5, 3, 4)
    expected = F.interpolate(image, (6, 5), mode="bicubic")[0].flatten(1).t()
    resized = resize_position_table(table, (6, 5), prefix_tokens=2, grid=(3, 4), mode="bicubic")
    torch.testing.assert_close(resized, torch.cat([table[:2], expected]))


def test_half_precision_is_resized_in_float32():
    table = torch.randn(17, 8).bfloat16()
    expected = resize_position_table(table.float(), (7, 7), antialias=True).bfloat16()
    assert torch.equal(resize_position_table(table, (7, 7), antialias=True), expected)


def test_the_same_grid_returns_the_table():
    table = torch.randn(17, 8)
    assert resize_position_table(table, (4, 4)) is table


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        (torch.zeros(18, 4), {}, "not a 4 x 4 grid"),
        (torch.zeros(17, 4), {"grid": (-4, -4)}, "not a -4 x -4 grid"),
        (torch.zeros(2, 17, 4), {}, r"\[1, tokens, dim\]"),
        (torch.zeros(17, 4, dtype=torch.long), {}, "holds floats"),
        (torch.zeros(17, 4), {"prefix_tokens": 17}, "prefix_tokens must be"),
        (torch.zeros(17, 4), {"new_grid": (0, 3)}, "two positive sizes"),
    ],
)
def test_bad_input_is_named(table, options, message):
    with pytest.raises(ValueError, match=message):
        resize_position_table(table, **{"new_grid": (3, 3)} | options)


def resize_everywhere(mesh):
    for case, (shape, new_grid, options) in enumerate(CASES):
        for index, placements in enumerate(placements_for(case, mesh, len(shape))):
            full = torch.randn(shape).to(torch.bfloat16 if index % 3 == 2 else torch.float32)
            is_partial = any(isinstance(placement, Partial) for placement in placements)
            full = full.double() if is_partial else full
            resized = resize_position_table(distribute(full, mesh, placements), new_grid, **options)
            assert resized.placements == placements
            assert resized.is_contiguous()
            expected = resize_position_table(full, new_grid, **options)
            assert_matches(resized, expected, exact=not is_partial)
    placements = (Shard(0),) if mesh.ndim == 1 else fsdp_tp()
    conform(lambda x: resize_position_table(x, (7, 7)), [randn(26, 3)], mesh, [placements])


@pytest.mark.parametrize("shape", MESHES, ids=str)
def test_every_placement_comes_back_with_the_bits_of_one_process(ranks, shape):
    on_mesh(ranks, shape, resize_everywhere)


def resize_for_384_px(mesh, table):
    dtensor_ext.uninstall()  # the call stands on its own
    results = []
    for dim in (0, 1, 2):  # FSDP's Shard(0) leaves the whole table on the first rank
        sharded = distribute(table, mesh, [Shard(dim)])
        resized = resize_position_table(sharded, (24, 24), mode="bicubic", align_corners=False)
        results.append(resized.full_tensor().numpy())
    return results


def test_a_real_vit_gives_the_logits_of_transformers_own_interpolation(ranks):
    from transformers import ViTForImageClassification

    name = "google/vit-base-patch16-224"
    try:
        model = ViTForImageClassification.from_pretrained(name).eval()
    except OSError as error:
        pytest.skip(f"{name} is neither cached nor reachable: {error}")
    fractal = Image.effect_mandelbrot((384, 384), (-2, -1.5, 1, 1.5), 100)
    pixels = torch.frombuffer(bytearray(fractal.tobytes()), dtype=torch.uint8) / 127.5 - 1
    pixels = pixels.view(1, 1, 384, 384).repeat(1, 3, 1, 1)

    embeddings = model.vit.embeddings
    first, *others = on_mesh(ranks, (4,), resize_for_384_px, embeddings.position_embeddings.data)[0]
    assert all((other == first).all() for other in others)
    with torch.no_grad():
        expected = model(pixels, interpolate_pos_encoding=True).logits
        embeddings.position_embeddings.data = torch.from_numpy(first)
        embeddings.image_size = embeddings.patch_embeddings.image_size = (384, 384)
        assert torch.equal(model(pixels).logits, expected)
