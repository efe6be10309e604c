"""Heavy padding and varlen attention, against transformers on each row alone."""

from unittest.mock import patch

import pytest

from tests.support.graphs_on_cpu import varlen_on_cpu
from tests.support.runs import overrides, write_dataset
from tests.support.stepping import first_step
from tests.training.test_shared_images import (
    EVERYTHING,
    ROWS,
    assert_same_gradients,
    each_row_alone,
)
from tiletune.autotune import step_config
from tiletune.data.batching import micro_batches
from tiletune.models.common import attention as attention_kernels


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("data"), ROWS)


def padded_step(pairs):
    """Also the most blank tiles and ignored labels in any micro-batch."""
    blank, ignored, pack = [0], [0], micro_batches.pack_micro_batch

    def counted(*args, **options):
        micro = pack(*args, **options)
        if micro.canvases:
            blank.append(len(micro.batch.images.pixels) - sum(c.tiles for c in micro.canvases))
        ignored.append(int((micro.batch.labels < 0).sum()))
        return micro

    with (
        varlen_on_cpu(),
        patch.object(attention_kernels, "suits_flash_attention", lambda *_: True),  # fp32 too
        patch.object(step_config, "EAGER_PADDING", 3.0),
        patch.object(micro_batches, "pack_micro_batch", counted),
    ):
        return *first_step(pairs), max(blank), max(ignored)


@pytest.mark.parametrize("family", ["mllama", "idefics3", "gemma3", "qwen3_vl"])
@pytest.mark.parametrize(
    ("size", "mesh"),
    [(1, ()), (2, ()), (2, ("mesh.replicate=2",)), (4, ("mesh.tp=2",))],
    ids=["1 rank", "FSDP 2", "replicas", "2x2"],
)
def test_padding_changes_neither_loss_nor_gradients(
    ranks, model_of, data, tmp_path, family, size, mesh
):
    model = model_of(family)
    pairs = overrides(model, data, tmp_path, *EVERYTHING, *mesh)
    loss, gradients, spec, blank, ignored = ranks(size).run(padded_step, pairs)[0]
    expected_loss, expected = each_row_alone(model, data)
    assert blank and ignored
    assert loss == pytest.approx(expected_loss, abs=1e-5)
    assert len(gradients) == len(expected)
    assert_same_gradients(gradients, expected, spec)
