import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tiletune.data.batching.bin_packing import bin_pack


@settings(derandomize=True, database=None)
@given(st.lists(st.integers(1, 100), max_size=40), st.integers(1, 5), st.integers(1, 4))
def test_every_sample_lands_once_in_the_fewest_rounds(costs, ranks, size):
    rounds = bin_pack(costs, [1] * len(costs), ranks, size)
    placed = [sample for by_rank in rounds for members in by_rank for sample in members]
    assert sorted(placed) == list(range(len(costs)))
    assert all(len(by_rank) == ranks and max(map(len, by_rank)) <= size for by_rank in rounds)
    assert (len(rounds) - 1) * ranks * size < max(len(costs), 1)


def test_ranks_of_a_round_get_equal_work_where_dealing_in_turn_would_not():
    costs = [4, 1, 4, 1, 4, 1, 4, 1]
    for size in (1, 2, 4):
        for by_rank in bin_pack(costs, [1] * 8, 2, size):
            assert len({sum(costs[sample] for sample in members) for members in by_rank}) == 1


@pytest.mark.parametrize("room", [-5, 9, 30, 1000])
def test_by_size_every_sample_is_placed_and_only_a_lone_one_exceeds_the_room(room):
    sizes = [20, 1, 1, 2, 9, 3, 3, 8, 1, 4, 4]
    rounds = bin_pack([size**2 for size in sizes], sizes, 2, room)
    micro_batches = [members for by_rank in rounds for members in by_rank]
    assert sorted(sample for members in micro_batches for sample in members) == list(range(11))
    assert all(len(m) == 1 or sum(sizes[i] for i in m) <= max(room, 0) for m in micro_batches)
    assert len(rounds) <= {-5: 6, 9: 4, 30: 2, 1000: 1}[room]
