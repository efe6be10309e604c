from hypothesis import given, settings
from hypothesis import strategies as st

from tiletune.batching.spread import spread


@settings(derandomize=True, database=None)
@given(st.lists(st.integers(1, 100), max_size=40), st.integers(1, 5), st.integers(1, 4))
def test_every_sample_lands_once_in_the_fewest_rounds(costs, ranks, size):
    rounds = spread(costs, ranks, size)
    placed = [sample for by_rank in rounds for members in by_rank for sample in members]
    assert sorted(placed) == list(range(len(costs)))
    assert all(len(by_rank) == ranks and max(map(len, by_rank)) <= size for by_rank in rounds)
    assert (len(rounds) - 1) * ranks * size < max(len(costs), 1)


def test_ranks_of_a_round_get_equal_work_where_dealing_in_turn_would_not():
    costs = [4, 1, 4, 1, 4, 1, 4, 1]
    for size in (1, 2, 4):
        for by_rank in spread(costs, 2, size):
            assert len({sum(costs[sample] for sample in members) for members in by_rank}) == 1
