"""Padding at the real sizes: few buckets, at a small cost."""

from unittest.mock import patch

import pytest

from tests.support.workloads import MIXED, SMALL, Rows, executed_flops, without_pixels
from tiletune.autotune import step_config as settings
from tiletune.cuda_graphs import bucket_of


@pytest.mark.parametrize(
    ("name", "keys", "text_only", "gibibytes"),
    [
        ("smolvlm_lora", SMALL, 0.15, 79),
        ("smolvlm_lora", (), 0.15, 23),
        ("11b_qlora", ("train.micro_batch_size=1",), 0, 23),
    ],
    ids=["SmolVLM at 256 px", "SmolVLM", "11B"],
)
def test_a_thousand_steps_of_mixed_rows(name, keys, text_only, gibibytes):
    """Images of three shapes, and answers of 4 to 220 tokens."""
    padded, exact = (Rows(name, keys, MIXED, (4, 220), text_only) for _ in range(2))
    setting, family = padded.step_config(gibibytes), padded.family
    assert setting.cuda_graphs
    buckets, flops, least = set(), 0, 0
    with without_pixels():
        for _ in range(1000):
            for micro in padded.step(setting):
                buckets.add(bucket_of(micro.batch))
                flops += executed_flops(family, micro.batch)
            with patch.object(settings, "GRAPH_PADDING", 0):
                least += sum(executed_flops(family, m.batch) for m in exact.step(setting))
    print(f"{len(buckets)} buckets, and padding adds {flops / least - 1:.1%}")
    assert len(buckets) <= 24
    assert 1 < flops / least <= 1.1


def test_many_kinds_of_images_in_one_micro_batch_stay_eager():
    keys = ["model.tile_size=112"]
    mixed, alike = (Rows("11b_qlora", keys, sizes, (4, 220)) for sizes in (MIXED, MIXED[:1]))
    assert alike.step_config().cuda_graphs and alike.step_config().micro_batch_size == 16
    assert not mixed.step_config().cuda_graphs
