import pytest
import torch
import torch.nn.functional as F
from torchtune.models.clip._position_embeddings import (
    TiledTokenPositionalEmbedding,
    TilePositionalEmbedding,
)

from checkpoint.export import save_checkpoint
from checkpoint.open import open_source
from tests.checkpoint.weights import assert_same_bits, loaded
from tests.support.runs import overrides, run_recipe, write_dataset
from tests.support.tiny import ratios
from tiletune.models.mllama.keys import (
    LOCAL_TABLE,
    POSITION_TABLES,
    POST_TILE_TABLE,
    PRE_TILE_TABLE,
    TILE_TABLES,
    TILED_TABLE,
)

GEOMETRIES = [(70, 4), (28, 4), (14, 4), (42, 2), (42, 1), (56, 6), (28, 9)]
FP32_ROUNDING = {"atol": 1e-6, "rtol": 0}
resize_tiled = TiledTokenPositionalEmbedding._resize_global_position_embedding


def with_tables(source, folder, fill, format):
    opened, tensors = open_source(str(source)), loaded(source)
    tensors |= {name: fill(tensors[name]) for name in POSITION_TABLES}
    save_checkpoint(tensors, opened.description, opened.dtypes, folder, format)
    return folder


def used(max_tiles):
    sides = torch.arange(1, max_tiles + 1)
    return sides[:, None] * sides <= max_tiles


@pytest.fixture(scope="module")
def full_grid(tiny, tmp_path_factory):
    torch.manual_seed(0)
    return with_tables(
        tiny(tile_size=42), tmp_path_factory.mktemp("full"), torch.randn_like, "meta"
    )


@pytest.mark.parametrize(("tile_size", "max_tiles"), GEOMETRIES)
def test_a_full_grid_resizes_as_in_torchtune(full_grid, tile_size, max_tiles):
    old, new = loaded(full_grid), loaded(full_grid, tile_size, max_tiles)
    side = tile_size // 14
    local = TiledTokenPositionalEmbedding._resize_local_position_embedding(old[LOCAL_TABLE], side)
    expected = old | {
        LOCAL_TABLE: local,
        TILED_TABLE: resize_tiled(old[TILED_TABLE], max_tiles, side),
    }
    for name in (PRE_TILE_TABLE, POST_TILE_TABLE):
        expected[name] = TilePositionalEmbedding._resize_position_embedding(old[name], max_tiles)
    torch.testing.assert_close(new, expected, **FP32_ROUNDING)


@pytest.mark.parametrize(("tile_size", "max_tiles"), GEOMETRIES)
def test_a_partial_grid_is_a_mean_over_known_cells(tiny, tile_size, max_tiles):
    source = tiny(tile_size=42)
    old, new = loaded(source)[TILED_TABLE], loaded(source, tile_size, max_tiles)[TILED_TABLE]
    known = used(4)[:, :, None, None].expand_as(old).float()
    total, weight = (resize_tiled(table, max_tiles, tile_size // 14) for table in (old, known))
    reached = used(max_tiles)[:, :, None, None] & (weight > 1e-3)
    torch.testing.assert_close(new[reached], (total / weight)[reached], **FP32_ROUNDING)
    assert not new[~used(max_tiles)].any()


@pytest.mark.parametrize("layout", ["partial grid", "full grid", "rows"])
def test_a_constant_table_stays_constant(tiny, tmp_path, layout):
    source = tiny(tile_size=42, grid=layout != "rows")
    format = "meta" if layout == "full grid" else "hf"
    folder = with_tables(source, tmp_path / "constant", lambda t: torch.full_like(t, 0.3), format)
    for tile_size, max_tiles in GEOMETRIES:
        tensors = loaded(folder, tile_size, max_tiles)
        for name in POSITION_TABLES:
            partial = layout == "partial grid" and name in TILE_TABLES
            table = tensors[name][used(max_tiles)] if partial else tensors[name]
            torch.testing.assert_close(table, torch.full_like(table, 0.3), atol=1e-7, rtol=0)


def test_each_row_is_resized_as_its_own_canvas(tiny):
    source = tiny(grid=False)
    old, new = loaded(source)[TILED_TABLE], loaded(source, 70)[TILED_TABLE]
    assert torch.equal(new[:, :, 0], old[:, :, 0])

    def canvas(tiles, columns, side):
        squares = [tile[1:].T.reshape(-1, side, side) for tile in tiles]
        bands = [torch.cat(squares[i : i + columns], dim=2) for i in range(0, len(tiles), columns)]
        return torch.cat(bands, dim=1)[None]

    for row, (rows, columns) in enumerate([(0, 0), *ratios(4)]):
        pieces = [(slice(slot, slot + 1), 1, 1) for slot in range(rows * columns, 4)]
        for slots, high, wide in pieces + [(slice(rows * columns), rows, columns)] * bool(row):
            before, after = canvas(old[row, slots], wide, 2), canvas(new[row, slots], wide, 5)
            expected = F.interpolate(
                before, (5 * high, 5 * wide), mode="bilinear", align_corners=True
            )
            torch.testing.assert_close(after, expected, **FP32_ROUNDING)


@pytest.mark.parametrize("max_tiles", [2, 6])
def test_rows_of_ratios_that_remain_are_kept(tiny, max_tiles):
    old, new = loaded(tiny(grid=False)), loaded(tiny(grid=False), max_tiles=max_tiles)
    slots = min(max_tiles, 4)
    for name in TILE_TABLES:
        for ratio in ratios(slots):
            before, after = ratios(4).index(ratio) + 1, ratios(max_tiles).index(ratio) + 1
            assert torch.equal(new[name][after, :slots], old[name][before, :slots])


@pytest.mark.parametrize("grid", [True, False])
def test_what_keeps_its_shape_keeps_its_bits(tiny, grid):
    old, new = loaded(tiny(grid=grid)), loaded(tiny(grid=grid), tile_size=56)
    assert_same_bits(loaded(tiny(grid=grid), 28, 4), old)
    for name in (LOCAL_TABLE, TILED_TABLE):
        assert torch.equal(new.pop(name)[..., 0, :], old.pop(name)[..., 0, :])
    assert_same_bits(new, old)


@pytest.mark.parametrize(("rule", "side"), [("crop", 2), ("wrap", 5)])
@pytest.mark.parametrize("layout", [{}, {"grid": False}])
def test_a_rule_that_selects_patches_does_so_in_every_tile(
    ranks, tiny, tmp_path, rule, side, layout
):
    base, data = tiny(tile_size=42, **layout), write_dataset(tmp_path / "data")
    keys = (f"model.tile_size={14 * side}", f"model.resize={rule}", "train.steps=0")
    ranks(2).run(run_recipe, overrides(base, data, tmp_path / "run", *keys))
    expected = loaded(base)
    for name in (LOCAL_TABLE, TILED_TABLE):
        class_token, patches = expected[name].split([1, 9], dim=-2)
        repeated = patches.unflatten(-2, (3, 3)).tile(2, 2, 1)[..., :side, :side, :]
        expected[name] = torch.cat([class_token, repeated.flatten(-3, -2)], dim=-2)
    torch.testing.assert_close(loaded(tmp_path / "run" / "final"), expected, **FP32_ROUNDING)
