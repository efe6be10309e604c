"""Each resize empties DTensor's caches, and planning anew is a quarter of the next tiny run."""

from functools import cache

import torch
from torch.distributed._functional_collectives import _are_we_tracing
from torch.distributed.tensor import DTensor

# Every run calls these on every weight, and dtensor_ext has no rule for them.
_OPS = ("detach", "empty_like", "zeros_like", "_fused_adamw_")


def keep_stock_plans():
    propagator = DTensor._op_dispatcher.sharding_propagator
    ops = {getattr(torch.ops.aten, name).default for name in _OPS}
    plan = propagator.propagate_op_sharding_non_cached
    kept = cache(plan)
    propagator.propagate_op_sharding_non_cached = lambda call: (
        kept(call) if call.op in ops and not _are_we_tracing() else plan(call)
    )
