import pytest
import torch

from tests.support.local_model import all_logits, load_model
from tests.support.oracle import encode, load_transformers, our_samples, read_rows
from tests.support.runs import IMAGE, ROWS, chat, text, write_dataset
from tiletune.models.registry import tensor_shapes

EVERY_LAYOUT = [
    chat([IMAGE, text("This?")], "Yes.", images=[f"{name}.png"])
    for name in ("1x3", "2x1", "4x1", "2x2")
]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"grid": False},
        {"tile_size": 140},
        {"max_tiles": 9},
        {"text": {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}}},
        {"vision": {"norm_eps": 1e-2}, "text": {"rms_norm_eps": 1e-2}},
    ],
    ids=["grid", "rows", "large tiles", "nine tiles", "plain rope", "other eps"],
)
def test_packed_logits_equal_transformers_on_each_sample_alone(tiny, tmp_path, options):
    checkpoint = tiny(**options)
    data = write_dataset(tmp_path, ROWS + EVERY_LAYOUT, options.get("tile_size", 28))
    model = load_model(checkpoint)
    assert model.spec.vision.table_layout == ("grid" if options.get("grid", True) else "rows")
    ours = all_logits(model, *our_samples(checkpoint, data))
    reference, processor = load_transformers(checkpoint)
    for logits, row in zip(ours, read_rows(data), strict=True):
        with torch.no_grad():
            expected = reference(**encode(processor, *row)).logits[0]
        torch.testing.assert_close(logits, expected, atol=1e-5, rtol=0)


def test_parameters_have_the_names_and_shapes_of_the_checkpoint_package(tiny):
    model = load_model(tiny())
    shapes = {name: tuple(weight.shape) for name, weight in model.weights().items()}
    assert shapes == tensor_shapes(model.spec)
