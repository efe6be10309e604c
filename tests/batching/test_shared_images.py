from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from checkpoint.open import describe
from tests.support.released import write_released_config
from tiletune.autotune.memory import Activations, checkpointing_of
from tiletune.config.schema import Config, TrainConfig
from tiletune.data.batching.bin_packing import Capacity, assign_micro_batches, linked
from tiletune.data.processor import Prepared
from tiletune.models.registry import family_of


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    folder = write_released_config(tmp_path_factory.mktemp("11b"), "11b")
    return family_of(describe(str(folder)).spec)


def dealt(family, images, ranks, rows, tokens=40):
    """`images` has the contents of each row's."""
    canvas, blank = family.fullest_canvas(), Prepared("", [], [], [], [], False)
    batch = [
        [
            replace(
                blank,
                tokens=[row] * tokens,
                supervised=[True] * tokens,
                canvases=[canvas] * len(own),
                contents=tuple(own),
            )
        ]
        for row, own in enumerate(images)
    ]
    config, spec = (
        Config(train=TrainConfig(activation_checkpointing="selective")),
        family.spec,
    )
    activations = Activations(config, spec, torch.bfloat16, checkpointing_of(config, spec), True)
    return assign_micro_batches(batch, family, ranks, Capacity(activations.sample_bytes, rows=rows))


def test_an_images_questions_fill_one_micro_batch_in_the_room_of_two_rows(family):
    rounds = dealt(family, [[1], [2]] * 4, ranks=2, rows=2)
    assert rounds == [[[0, 2, 4, 6], [1, 3, 5, 7]]]


def test_they_part_where_a_rank_would_idle(family):
    assert dealt(family, [[1]] * 4, ranks=2, rows=4) == [[[0, 1], [2, 3]]]


def test_they_part_where_their_text_would_outgrow_the_room(family):
    assert dealt(family, [[1]] * 4, ranks=1, rows=2, tokens=8000) == [[[0, 1]], [[2, 3]]]
    assert len(dealt(family, [[1]] * 4, ranks=1, rows=1)) == 4


@settings(derandomize=True, database=None, deadline=None)
@given(
    st.lists(st.lists(st.integers(0, 5), max_size=2), max_size=20),
    st.integers(1, 4),
    st.integers(1, 4),
)
def test_every_row_lands_once(family, images, ranks, rows):
    rounds = dealt(family, images, ranks, rows)
    assert all(len(by_rank) == ranks for by_rank in rounds)
    placed = [row for by_rank in rounds for members in by_rank for row in members]
    assert sorted(placed) == list(range(len(images)))


def test_links_may_be_indirect():
    assert linked(["a", "", "b", "c", "ba", ""]) == [[0, 2, 4], [1], [3], [5]]
