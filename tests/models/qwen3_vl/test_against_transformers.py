import json
import random
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

import tiletune
from checkpoint.assets.bundle import Assets
from checkpoint.convert import convert
from checkpoint.errors import CheckpointError
from checkpoint.open import describe, open_source
from tests.support.comparing import check_model, check_samples, our_samples
from tests.support.qwen3_vl import RELEASES
from tests.support.receipts import write_rows
from tests.support.runs import IMAGE, ROWS, chat, text, write_dataset
from tests.support.tiny import released_template
from tiletune.cli import main
from tiletune.data.conversation import BadRow
from tiletune.data.sample import Canvas, TiledImage
from tiletune.errors import UserError
from tiletune.models.common import patch_grid
from tiletune.models.common.patch_grid import PatchGrids
from tiletune.models.registry import family_of, spec_from_config

SMALLEST = spec_from_config(RELEASES["Qwen/Qwen3-VL-2B-Instruct"], Assets(Path(), {}))


@pytest.mark.parametrize(
    ("kind", "max_pixels", "tokens"),
    [
        ({}, None, [9, 0, 0, 36, 51, 33, 21, 0]),
        ({"tied": False}, 700, [9, 0, 0, 9, 13, 15, 8, 0]),
        ({"patch_size": 16}, None, [4, 0, 0, 4, 14, 9, 6, 0]),  # enlarged to min_pixels
    ],
)
def test_an_export_computes_what_transformers_does(qwen3_vl, tmp_path, kind, max_pixels, tokens):
    data = write_dataset(tmp_path / "data", [*ROWS, chat("<b>e\u0301</b>", "7 €")], distinct=True)
    source = open_source(str(qwen3_vl(**kind)))
    convert(source, folder := tmp_path / "hf", "hf", max_pixels=max_pixels)
    theirs = transformers.AutoProcessor.from_pretrained(folder)
    assert check_samples(folder, data, theirs) == tokens
    check_model(folder, data)


def test_so_it_does_where_images_are_large_enough_for_dense_attention(
    qwen3_vl, tmp_path, monkeypatch
):
    monkeypatch.setattr(patch_grid, "DENSE_PATCHES", 16)
    processor, samples = our_samples(qwen3_vl(), data := write_dataset(tmp_path, distinct=True))
    assert len(processor.family.pack(samples, processor.normalization).images.attention.groups) == 5
    check_model(qwen3_vl(), data)


@pytest.mark.parametrize("max_pixels", [None, 1_000_000, 65_536, 4096])
def test_images_get_the_size_that_transformers_gives_them(max_pixels):
    spec, draws = SMALLEST.resized(max_pixels=max_pixels), random.Random(0)
    limits = min(65_536, max_pixels or 65_536), max_pixels or 16_777_216
    for _ in range(5000):
        width, height = (round(2 ** draws.uniform(5.5, 13)) for _ in range(2))
        canvas = family_of(spec).canvas(width, height)
        assert (canvas.height, canvas.width) == smart_resize(height, width, 32, *limits)


def test_the_table_is_resized_to_each_image_as_plain_torch_does():
    table, sizes = torch.randn(48 * 48, 3), [(1, 1), (7, 40), (24, 24), (31, 2)]
    images = [TiledImage.blank(1, Canvas(*size, 1, 1)) for size in sizes]
    grids = PatchGrids.of(images, ((1, 1, 1), (0, 0, 0)), SMALLEST.vision)
    found = grids.interpolated(table, 48).split([4 * rows * columns for rows, columns in sizes])
    for ours, (rows, columns) in zip(found, sizes, strict=True):
        size = 2 * rows, 2 * columns
        plain = F.interpolate(table.T.view(1, 3, 48, 48), size, mode="bilinear", align_corners=True)
        by_tile = plain.view(3, rows, 2, columns, 2).permute(1, 3, 2, 4, 0).reshape(-1, 3)
        torch.testing.assert_close(ours, by_tile, atol=1e-4, rtol=0)


def test_the_older_keys_for_the_limits_outrank_size_and_follow_a_new_limit(qwen3_vl, tmp_path):
    folder = shutil.copytree(qwen3_vl(), tmp_path / "model")
    assets = Assets.read(folder)
    assets.with_image_settings(
        assets.image_settings() | {"min_pixels": 900, "max_pixels": 1000}
    ).write(folder)
    data = write_dataset(tmp_path / "data", [ROWS[0], ROWS[3]])
    convert(open_source(str(folder)), tmp_path / "hf", "hf", max_pixels=300)
    for model, tokens in ((folder, [16, 9]), (tmp_path / "hf", [4, 4])):
        theirs = transformers.AutoProcessor.from_pretrained(model)
        assert check_samples(model, data, theirs) == tokens


@pytest.mark.parametrize(
    ("max_pixels", "size"), [(16_777_216, (1280, 1664)), (262_144, (448, 576))]
)
def test_a_pdfs_page_fits_the_default_token_limit(qwen3_vl, tmp_path, max_pixels, size):
    Image.new("RGB", (612, 792), "white").save(tmp_path / "letter.pdf", resolution=72)
    row = chat([IMAGE, text("What?")], "Blank.", images=["letter.pdf"])
    convert(open_source(str(qwen3_vl(patch_size=16))), tmp_path / "hf", "hf", max_pixels=max_pixels)
    [image] = our_samples(tmp_path / "hf", write_rows(tmp_path / "a.jsonl", [row]))[1][0].images
    assert (32 * image.columns, 32 * image.rows) == size


def test_a_template_that_drops_earlier_reasoning_names_the_remedy(qwen3_vl, tmp_path):
    folder = shutil.copytree(qwen3_vl(), tmp_path / "model")
    (folder / "chat_template.jinja").write_text(released_template("qwen3"))
    data = write_dataset(tmp_path, [chat("A?", "<think>Hm.</think>B.", "C?", "D.")])
    with pytest.raises(BadRow, match=r"or set data\.supervise=last"):
        our_samples(folder, data)


def test_reasoning_that_transformers_would_train_on_is_not_dropped(qwen3_vl, tmp_path):
    folder = shutil.copytree(qwen3_vl(), tmp_path / "model")
    (folder / "chat_template.jinja").write_text(released_template("qwen3"))
    apart, joined = chat("A?", "B."), chat("A?", "<think>Hm.</think>B.")
    apart["messages"][-1]["reasoning_content"] = "Hm."
    data = write_rows(tmp_path / "apart.jsonl", [chat("C?", "D."), apart])
    keys = f"data.path={data}", "train.trainable=[decoder]", f"output_dir={tmp_path / 'run'}"
    with pytest.raises(tiletune.Error, match=r"apart\.jsonl:2: .*reasoning_content.*<think>"):
        tiletune.train(f"checkpoint.path={folder}", *keys)
    pair = {"chosen": joined["messages"], "rejected": apart["messages"]}
    pairs = f"data.path={write_rows(tmp_path / 'pair.jsonl', [pair])}", "train.objective=dpo"
    with pytest.raises(tiletune.Error, match=r"pair\.jsonl:1: .*reasoning_content"):
        tiletune.train(f"checkpoint.path={folder}", *keys[1:], *pairs)
    tiletune.train(f"checkpoint.path={qwen3_vl()}", *keys)  # the Instruct template ignores it
    [sample] = our_samples(folder, write_rows(tmp_path / "joined.jsonl", [joined]))[1]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    expected = tokenizer.apply_chat_template(apart["messages"], tokenize=False)
    assert tokenizer.decode(sample.tokens) == expected


def test_a_sliver_of_an_image_is_a_bad_row(qwen3_vl, tmp_path):
    data = write_dataset(tmp_path, [chat([IMAGE, text("A?")], "B.", images=["1x1.png"])])
    Image.new("RGB", (1, 201)).save(tmp_path / "1x1.png")
    with pytest.raises(BadRow, match=r"train\.jsonl:1: an image of 1 x 201 px"):
        our_samples(qwen3_vl(), data)


@pytest.mark.parametrize(
    ("file", "section", "setting", "named"),
    [
        ("config.json", None, {"model_type": "qwen3_vl_moe"}, "type 'qwen3_vl_moe'"),
        ("config.json", "text_config", {"model_type": "qwen3_vl_moe_text"}, None),
        ("config.json", "text_config", {"attention_bias": True}, None),
        (
            "config.json",
            "text_config",
            {"rope_scaling": {"rope_type": "yarn"}},
            "rope_type is 'yarn'",
        ),
        (
            "config.json",
            "text_config",
            {"rope_scaling": {"mrope_interleaved": False}},
            "mrope_interleaved is",
        ),
        ("config.json", "vision_config", {"hidden_act": "silu"}, None),
        ("config.json", "vision_config", {"deepstack_visual_indexes": [1, 0]}, None),
        ("config.json", "vision_config", {"num_position_embeddings": 24}, None),
        ("processor_config.json", "image_processor", {"do_resize": False}, None),
        ("processor_config.json", "image_processor", {"merge_size": 1}, None),
    ],
)
def test_settings_that_we_do_not_compute_are_refused(
    qwen3_vl, tmp_path, file, section, setting, named
):
    path = shutil.copytree(qwen3_vl(), tmp_path / "model") / file
    content = json.loads(path.read_text())
    content.get(section, content).update(setting)
    path.write_text(json.dumps(content))
    with pytest.raises(CheckpointError, match=f"{path}.*{named or next(iter(setting)) + ' is'}"):
        describe(str(path.parent))


@pytest.mark.parametrize(
    ("key", "message"),
    [
        (
            "model.tile_size=448",
            "have no tiles. Leave out the tile size and count, and set model.max_pixels",
        ),
        ("model.max_tiles=4", "have no tiles"),
        ("model.scale_factor=4", "have no scale factor that can change"),
        ("model.resize=crop", "Leave out model.resize, or --resize"),
        ("model.max_pixels=48", "It is an area"),
        ("data.max_tokens=40", "Raise that limit, or lower model.max_pixels"),
    ],
)
def test_what_the_family_cannot_take_is_refused(qwen3_vl, tmp_path, capsys, key, message):
    keys = (f"checkpoint.path={qwen3_vl()}", f"data.path={write_dataset(tmp_path / 'data')}", key)
    with pytest.raises(SystemExit):
        main(["train", *keys, f"output_dir={tmp_path / 'run'}", "--nproc-per-node=1"])
    assert message in capsys.readouterr().err


def test_convert_refuses_a_resize_rule(qwen3_vl, tmp_path, capsys):
    with pytest.raises(SystemExit):
        main(["convert", str(qwen3_vl()), str(tmp_path / "hf"), "--to=hf", "--resize=crop"])
    assert "Leave out model.resize, or --resize" in capsys.readouterr().err
    assert not (tmp_path / "hf").exists()


def test_a_video_is_refused_by_name(qwen3_vl, tmp_path):
    row = chat([{"type": "video", "video": "a.mp4"}, text("What happens?")], "Rain.")
    with pytest.raises(UserError, match="a part has type 'video'"):
        our_samples(qwen3_vl(), write_dataset(tmp_path, [row]))
