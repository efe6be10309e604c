import numpy as np

from tiletune.data.batching.sampler import BatchOrder, hold_out


def test_each_epoch_holds_every_sample_once_in_a_new_order():
    order = BatchOrder(np.arange(10), batch_size=4, seed=0)
    epochs = [[i for step in steps for i in order.batch(step)] for steps in ((1, 2, 3), (4, 5, 6))]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(10))
    assert epochs[0] != epochs[1]
    assert len(order.batch(3)) == 2


def test_the_order_is_numpys_frozen_stream_so_stored_runs_resume_alike():
    expected = np.random.RandomState([7, 1]).permutation(10)[:4].tolist()
    assert BatchOrder(np.arange(10), batch_size=4, seed=7).batch(4) == expected


def test_repeats_of_a_held_out_row_are_neither_trained_on_nor_counted_twice():
    row_ids = np.arange(30) % 10
    training, validation = hold_out(row_ids, 0.3, seed=0)
    assert len(validation) == len(set(row_ids[validation])) == 3
    assert len(training) == 21
    assert not set(row_ids[training]) & set(row_ids[validation])


def test_groups_are_shuffled_as_one_and_anew_in_each_epoch():
    groups = np.arange(12) % 4
    order = BatchOrder(np.arange(12) + 100, batch_size=3, seed=0, groups=groups)
    steps = [order.batch(step) for step in range(1, 9)]
    assert all(len({sample % 4 for sample in batch}) == 1 for batch in steps)
    assert sorted(sample for batch in steps[:4] for sample in batch) == list(range(100, 112))
    assert [min(batch) for batch in steps[:4]] != [min(batch) for batch in steps[4:]]
    assert BatchOrder(np.arange(12), 3, None, groups).batch(2) == [1, 5, 9]
