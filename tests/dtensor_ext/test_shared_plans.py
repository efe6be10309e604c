"""The plans that the tests' ranks share are those that each would have made."""

import torch
from torch.distributed.tensor import Shard
from torch.distributed.tensor.debug import _clear_sharding_prop_cache

from tests.dtensor_ext.harness import assert_matches, distribute, on_mesh, randn


def twice_each(mesh):
    full = randn(5, 3)
    for _ in range(2):
        _clear_sharding_prop_cache()
        x = distribute(full, mesh, [Shard(0)])
        for order in (1, 2, 3):
            assert_matches(
                torch.linalg.vector_norm(x, order), torch.linalg.vector_norm(full, order)
            )
        assert_matches(x.new_zeros(5, 3), full.new_zeros(5, 3))  # each rank has its own rows
        for factor in (2, 2.5):
            _clear_sharding_prop_cache()
            assert_matches(x.long() * factor, full.long() * factor)


def test_they_keep_a_norms_order_a_ranks_shape_and_a_scalars_type(ranks):
    on_mesh(ranks, (2,), twice_each)
