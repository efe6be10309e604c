"""The released SmolVLM-256M. TILETUNE_TEST_SLOW=1 adds the cases that take minutes."""

import pytest
import torch
from PIL import Image
from transformers import AutoProcessor

import tiletune
from checkpoint.convert import convert
from checkpoint.errors import CheckpointError
from checkpoint.export import exported_assets
from checkpoint.open import describe, open_source
from tests.support.comparing import check_model, check_samples, their_loss
from tests.support.oracle import load_transformers
from tests.support.runs import (
    IMAGE,
    ROWS,
    chat,
    metrics,
    overrides,
    run_recipe,
    stored_tensors,
    text,
    write_dataset,
)
from tests.support.slow import slow

SPACED = chat("Sum  12 +\t 345\n\n", " 357 é🙂")


def test_tokens_labels_and_pixels_are_the_processors(smolvlm, tmp_path):
    data = write_dataset(tmp_path, ROWS[2:5], tile_size=300)
    assert check_samples(smolvlm, data, AutoProcessor.from_pretrained(smolvlm)) == [0, 17, 18]


def test_an_export_makes_transformers_split_text_as_tokenizer_json_does(smolvlm, tmp_path):
    """From the release itself, transformers 5 parts two spaces before a digit, and 4 does not."""
    source = open_source(str(smolvlm))
    exported_assets(source.description, source.dtypes, "hf").write(tmp_path)
    data = write_dataset(tmp_path / "data", [SPACED])
    assert check_samples(smolvlm, data, AutoProcessor.from_pretrained(tmp_path)) == [0]


SMALL, BOTH = {"tile_size": 64, "max_tiles": 4}, [ROWS[1], ROWS[4]]
SPLIT = [chat([IMAGE, text("What?")], "A dog.", images=["1x4.png"])]


@pytest.mark.parametrize(
    ("geometry", "rows", "dtype"),
    [
        pytest.param(SMALL, BOTH, torch.float32, id="resized"),
        pytest.param(SMALL, BOTH, torch.float64, id="resized in float64"),
        pytest.param({"max_tiles": 1}, BOTH, torch.float32, id="unsplit", marks=slow),
        pytest.param({"max_tiles": 4}, SPLIT, torch.float32, id="split", marks=slow),
    ],
)
def test_logits_loss_gradients_and_replies_are_those_of_transformers(
    smolvlm, tmp_path, geometry, rows, dtype
):
    convert(open_source(str(smolvlm)), tmp_path / "hf", "hf", **geometry)
    data = write_dataset(tmp_path, rows, tile_size=300)
    # fp32 rounds single entries of the last norms' gradients by 2e-4, so float64 checks each entry.
    check_model(tmp_path / "hf", data, dtype, gradient_as_a_whole=dtype == torch.float32)


def test_no_steps_and_no_resize_give_the_source_back_bit_for_bit(ranks, smolvlm, tmp_path):
    keys = overrides(
        smolvlm, write_dataset(tmp_path), tmp_path / "run", "train.steps=0", "mesh.tp=3"
    )
    ranks(3).run(run_recipe, [*keys, "checkpoint.every=0"])
    found = stored_tensors(tmp_path / "run" / "final")
    torch.testing.assert_close(found, stored_tensors(smolvlm), atol=0, rtol=0)


@slow
def test_the_curve_is_the_same_on_every_mesh(ranks, smolvlm, tmp_path):
    data, curves = write_dataset(tmp_path), []
    settings = ("model.tile_size=64", "model.max_tiles=1", "train.steps=3", "checkpoint.every=0")
    settings += ("lora.rank=16", "train.trainable=[encoder,fusion,decoder]", "optimizer.lr=3e-4")
    for size, tp in ((1, 1), (2, 1), (3, 3), (6, 3)):
        output = tmp_path / f"{size}-ranks"
        ranks(size).run(
            run_recipe, overrides(smolvlm, data, output, *settings, f"mesh.tp={tp}"), timeout=900
        )
        curves.append(metrics(output, "loss"))
    print(curves)
    assert curves[1:] == [pytest.approx(curves[0], abs=1e-4, rel=0)] * 3


@pytest.mark.parametrize(
    ("geometry", "remedy"),
    [
        ((640,), "Use 512 or 704"),
        ((224,), "Use 192 or 256"),
        ((16,), "Use 64 or 128"),
        ((1152,), "Use 1024 or 2048"),
        ((1408,), "one of: 1, 4."),
    ],
)
def test_a_size_that_runtimes_cannot_take_is_refused_with_its_neighbours(smolvlm, geometry, remedy):
    with pytest.raises(CheckpointError, match=remedy):
        describe(str(smolvlm)).spec.resized(*geometry)


def test_final_keeps_a_short_lora_fine_tune_and_is_the_same_on_another_mesh(
    ranks, smolvlm, tmp_path
):
    rows = [chat([IMAGE, text("What?")], "A dog.", images=["1x1.png"])] * 2
    data, run = write_dataset(tmp_path, rows, tile_size=64), tmp_path / "run"
    keys = ("model.tile_size=64", "model.max_tiles=1", "train.steps=20", "optimizer.lr=2e-5")
    keys += ("lora.rank=16", "train.trainable=[encoder,fusion,decoder]", f"validation.path={data}")
    pairs = overrides(smolvlm, data, run, *keys)
    run_recipe(pairs)
    [validated] = metrics(run, "val_loss")
    assert validated < 0.8 * metrics(run, "loss")[0]
    assert their_loss(*load_transformers(run / "final"), data) == pytest.approx(validated, rel=0.01)
    first = (run / "final").rename(tmp_path / "first")
    ranks(3).run(run_recipe, [*pairs, "mesh.tp=3"], timeout=900)
    torch.testing.assert_close(stored_tensors(run / "final"), stored_tensors(first), atol=0, rtol=0)


def test_a_full_stop_does_not_make_a_right_reply_wrong(smolvlm):
    question = "Is this image red? Answer yes or no."
    rows = [{"image": Image.new("RGB", (64, 64), "red"), "question": question, "answer": "yes"}]
    result = tiletune.evaluate(smolvlm, "model.max_tiles=1", data=rows)
    assert (result.predictions[0]["prediction"], result.scores[0].exact_match) == (" Yes.", 1)
