"""eval and predict encode an image once, and refill their batch, with no change to any reply."""

from unittest.mock import patch

import pytest

import tiletune
from tests.support.oracle import load_transformers, read_rows
from tests.support.receipts import their_reply
from tests.support.runs import write_dataset
from tests.training.test_shared_images import ROWS, each_row_alone
from tests.training.test_shared_images import model as model
from tiletune.data import processor
from tiletune.inference.decoding import DecodeBatch
from tiletune.models.common.model import Model

NEW_TOKENS = 5


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("data"), ROWS)


def answer(command, model, data, *keys):
    """For Ranks.run: the loss, the replies, and how many images were decoded and encoded."""
    with (
        patch.object(processor, "decode", wraps=processor.decode) as decode,
        patch.object(Model, "encode", autospec=True, side_effect=Model.encode) as encode,
    ):
        result = command(str(model), *keys, data=data, max_new_tokens=NEW_TOKENS)
    rows = result if command is tiletune.predict else result.predictions
    loss = command is tiletune.evaluate and result.scores[0].loss
    return loss, [row["prediction"] for row in rows], decode.call_count, encode.call_count


@pytest.mark.parametrize("slots", ["auto", 1, 3])
def test_each_image_is_decoded_and_encoded_once_for_all_its_rows(model, data, slots):
    reference = load_transformers(model)
    expected = [their_reply(reference, m[:-1], images, NEW_TOKENS) for m, images in read_rows(data)]
    keys = [f"train.micro_batch_size={slots}"] * (slots != "auto")
    loss, *found = answer(tiletune.evaluate, model, data, *keys)
    assert found == [expected, 2, 2]
    assert loss == pytest.approx(each_row_alone(model, data)[0], abs=1e-5)
    assert answer(tiletune.predict, model, data, *keys)[1:] == (expected, 2, 2)


def test_the_default_batch_holds_more_than_trainings(tiny, data):
    with patch.object(
        DecodeBatch, "decode_step", autospec=True, side_effect=DecodeBatch.decode_step
    ) as advance:
        answer(tiletune.predict, tiny(), data)
    assert max(len(call.args[1]) for call in advance.call_args_list) == len(ROWS)
