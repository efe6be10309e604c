import re

import pytest

from tests.support.runs import ROWS, overrides, refusal, run_recipe, write_dataset


@pytest.mark.parametrize(
    ("rows", "keys", "message"),
    [
        (ROWS[1:3], [], "Add decoder to train.trainable"),
        (ROWS[1:3], ["lora.rank=2", "model.tile_size=42"], "Add decoder to train.trainable"),
        (ROWS[:1], ["optimizer.lr=0", "optimizer.decoder_lr=1"], "optimizer.lr is 0"),
        (
            ROWS[1:3],
            ["train.trainable=[fusion,decoder]", "optimizer.decoder_lr=0"],
            "decoder_lr is 0",
        ),
    ],
)
def test_a_run_in_which_no_weight_can_change_is_refused(rows, keys, message, tiny, tmp_path, ranks):
    pairs = overrides(tiny(), write_dataset(tmp_path, rows), tmp_path / "out", *keys)
    (said,) = ranks(1).run(refusal, pairs)
    assert said.startswith("No weight can change")
    assert message in said


def test_keys_that_have_no_effect_are_named(tiny, tmp_path, capsys):
    keys = ("optimizer.decoder_lr=1e-4", "optimizer.encoder_lr=1e-4")
    run_recipe(overrides(tiny(), write_dataset(tmp_path), tmp_path / "out", "train.steps=0", *keys))
    named = re.findall(r"Warning: (\S+) has no effect", capsys.readouterr().out)
    assert named == ["optimizer.decoder_lr"]
