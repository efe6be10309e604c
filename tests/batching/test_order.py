import numpy as np

from tiletune.batching.order import BatchOrder, hold_out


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
