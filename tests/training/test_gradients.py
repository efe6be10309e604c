"""Loss and gradients of the real step, against transformers on each sample alone."""

import re
from functools import cache

import pytest
import torch

from tests.support.oracle import load_transformers, read_rows, token_mean_loss
from tests.support.runs import ROWS, overrides, write_dataset
from tests.support.stepping import first_step
from tests.support.tiny import ratios
from tiletune.models.mllama.keys import TILE_TABLES
from tiletune.models.registry import family_of

FROZEN_DECODER = "train.trainable=[encoder,fusion]"
VISION_KEYS = r"vision_model|projector|language_model\.layers\.[02]\."


@cache
def transformers_step(checkpoint, data):
    model, processor = load_transformers(checkpoint)
    loss = token_mean_loss(model, processor, read_rows(data))
    loss.backward()
    return loss.item(), {name: weight.grad for name, weight in model.named_parameters()}


def summed_over_copies(rows, shape):
    slots, grid = rows.view(len(rows), *shape[1:]), torch.zeros(shape)
    for index, (height, width) in enumerate(ratios(shape[0]), start=1):
        grid[:height, :width] += slots[index, : height * width].unflatten(0, (height, width))
    return grid


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("data"))


@pytest.mark.parametrize(
    ("size", "options", "settings"),
    [
        (1, {"real_tokenizer": True}, ["train.micro_batch_size=7"]),
        (2, {"real_tokenizer": True, "grid": False}, ["mesh.tp=2"]),
        (2, {"text": {"intermediate_size": 37, "vocab_size": 515}}, ["mesh.tp=2"]),
        (1, {"text": {"cross_attention_layers": [1, 3]}}, []),
        (1, {"grid": False}, ["train.activation_checkpointing=false"]),
        (2, {}, ["train.micro_batch_size=1", "train.activation_checkpointing=true"]),
        (2, {}, ["mesh.tp=2", "train.activation_checkpointing=keep_attention"]),
        (3, {"grid": False}, ["mesh.reshard_after_forward=false"]),
        (4, {}, ["mesh.tp=2", "train.micro_batch_size=1", "train.activation_checkpointing=full"]),
        (4, {}, ["mesh.replicate=2", "mesh.cpu_offload=true"]),
        # The cheapest round holds text alone.
        (2, {}, ["mesh.replicate=2", "train.micro_batch_size=1"]),
        (4, {}, ["mesh.replicate=2", "mesh.tp=2", "train.micro_batch_size=1"]),
        # A frozen head takes another path through the loss, here over many blocks.
        (2, {"real_tokenizer": True}, [FROZEN_DECODER]),
        (2, {"real_tokenizer": True}, [FROZEN_DECODER, "mesh.tp=2"]),
        (2, {}, [FROZEN_DECODER, "mesh.replicate=2", "train.micro_batch_size=1"]),
    ],
)
def test_loss_and_gradients_equal_transformers(
    ranks, tiny, data, tmp_path, size, options, settings
):
    checkpoint = tiny(**options)
    everything = ["train.trainable=[encoder,fusion,decoder]", f"train.batch_size={len(ROWS)}"]
    pairs = overrides(checkpoint, data, tmp_path, *everything, *settings)
    loss, gradients, spec = ranks(size).run(first_step, pairs)[0]
    expected_loss, expected = transformers_step(checkpoint, data)
    assert loss == pytest.approx(expected_loss, abs=1e-5)
    trained = VISION_KEYS if FROZEN_DECODER in settings else ""
    assert len(gradients) == sum(bool(re.search(trained, key)) for key in expected)
    for name, gradient in gradients.items():
        wanted = expected[family_of(spec).module_key(name)]
        if name in TILE_TABLES and spec.vision.table_layout == "grid":
            wanted = summed_over_copies(wanted, gradient.shape)
        scale = wanted.abs().max()
        assert scale > 0, name
        error = (gradient - wanted.view_as(gradient)).abs().max()
        assert error <= 1e-4 * min(scale, 1), f"{name}: off by {error} of {scale}"
