"""eval and predict encode an image once, and refill their batch, with no change to any reply."""

from unittest.mock import patch

import pytest

import tiletune
from tests.support.comparing import our_samples
from tests.support.oracle import load_transformers, read_rows
from tests.support.receipts import their_reply, write_receipts
from tests.support.runs import IMAGE, chat, text, write_dataset
from tests.training.test_shared_images import ROWS, each_row_alone
from tests.training.test_shared_images import model as model
from tiletune.data import processor
from tiletune.data.sample import distinct_images
from tiletune.inference.decoding import DecodeBatch
from tiletune.models.common.model import Model

NEW_TOKENS = 5


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("data"), ROWS)


def answer(command, model, data, *keys):
    """The loss, the replies, the images that were decoded, and the tiles of each encoder pass."""
    with (
        patch.object(processor, "decode", wraps=processor.decode) as decode,
        patch.object(Model, "encode", autospec=True, side_effect=Model.encode) as encode,
    ):
        result = command(str(model), *keys, data=data, max_new_tokens=NEW_TOKENS)
    rows = result if command is tiletune.predict else result.predictions
    loss = command is tiletune.evaluate and result.scores[0].loss
    tiles = [len(call.args[1].pixels) for call in encode.call_args_list]
    return loss, [row["prediction"] for row in rows], decode.call_count, tiles


@pytest.mark.parametrize("slots", ["auto", 1, 3])
def test_each_image_is_decoded_and_encoded_once_for_all_its_rows(model, data, slots):
    reference = load_transformers(model)
    expected = [their_reply(reference, m[:-1], images, NEW_TOKENS) for m, images in read_rows(data)]
    keys = [f"train.micro_batch_size={slots}"] * (slots != "auto")
    loss, *found, tiles = answer(tiletune.evaluate, model, data, *keys)
    assert found == [expected, 2]
    if slots == "auto":  # one prefill holds all rows
        images = distinct_images(our_samples(model, data)[1])[0]
        assert tiles == [sum(len(image.pixels) for image in images)]
    assert loss == pytest.approx(each_row_alone(model, data)[0], abs=1e-5)
    assert answer(tiletune.predict, model, data, *keys)[1:] == (expected, 2, tiles)


def test_the_default_batch_holds_more_than_trainings(tiny, data):
    with patch.object(
        DecodeBatch, "decode", autospec=True, side_effect=DecodeBatch.decode
    ) as advance:
        answer(tiletune.predict, tiny(), data)
    assert max(len(call.args[1]) for call in advance.call_args_list) == len(ROWS)


def test_workers_prepare_the_images_and_change_nothing(tiny, tmp_path):
    data = write_receipts(tmp_path / "data", 40, question="?")
    for command in (tiletune.evaluate, tiletune.predict):
        *expected, decoded, _ = answer(command, tiny(), data, "data.workers=0")
        assert answer(command, tiny(), data, "data.workers=2")[:3] == (*expected, 0)
        assert decoded == 40


def test_an_image_with_more_questions_than_the_batch_holds_is_encoded_once(model, tmp_path):
    rows = [chat([IMAGE, text(f"What is {n}?")], "It.", images=["1x1.png"]) for n in range(7)]
    data = write_dataset(tmp_path, rows)
    _, _, decoded, tiles = answer(tiletune.evaluate, model, data, "train.micro_batch_size=2")
    assert decoded == len(tiles) == 1
