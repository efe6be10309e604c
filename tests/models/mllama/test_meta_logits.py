import pytest
import torch

from tests.support.local_model import all_logits, load_model
from tests.support.meta_reference import meta_logits, meta_model, write_meta
from tests.support.oracle import normalized, our_samples
from tests.support.runs import IMAGE, ROWS, chat, text, write_dataset


@pytest.mark.parametrize("tile_size", [28, 140])
def test_packed_logits_equal_metas_reference_on_each_sample_alone(tiny, tmp_path, tile_size):
    checkpoint = tiny(tile_size=tile_size) if tile_size != 28 else tiny()
    rows = [*ROWS, chat([IMAGE, text("This?")], "Yes.", images=["1x3.png"])]
    samples, normalization = our_samples(checkpoint, write_dataset(tmp_path, rows, tile_size))
    assert {len(image.pixels) for sample in samples for image in sample.images} == {1, 2, 3, 4}
    ours = all_logits(load_model(checkpoint, "meta"), samples, normalization)
    other = all_logits(load_model(checkpoint, "transformers"), samples, normalization)
    with torch.no_grad(), meta_model(write_meta(checkpoint, tmp_path / "meta")) as reference:
        for sample, logits, other_logits in zip(samples, ours, other, strict=True):
            images = [normalized(image, normalization) for image in sample.images]
            expected = meta_logits(reference, sample.tokens, images)
            torch.testing.assert_close(logits, expected, atol=1e-5, rtol=0)
            assert torch.allclose(other_logits, expected, atol=1e-3) == (not images)
