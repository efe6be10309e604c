"""What DTensor works out about torch's own rules, kept for the life of a rank.

Each install, and so each resize, empties DTensor's caches. A real run then plans its ops once more,
but the tests would spend a sixth of their time on it. Nothing of dtensor_ext's is remembered here.
"""

from torch.distributed._functional_collectives import _are_we_tracing
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._dtensor_spec import DTensorSpec
from torch.utils._pytree import tree_map_only

from dtensor_ext.strategies._torch_internals import Strategy


def remember_stock_plans():
    propagator = DTensor._op_dispatcher.sharding_propagator

    def stock_call(call):
        rule = propagator.op_single_dim_strategy_funcs.get(call.op)
        rule = rule or propagator.op_strategy_funcs.get(call.op)
        # Without a rule, an op is planned from its parts, and some of those may be ours.
        return None if rule is None or isinstance(rule, Strategy) else call

    _remember(propagator, "propagate_op_sharding_non_cached", stock_call)
    _remember(propagator, "_propagate_tensor_meta_non_cached", _whole_call)


def _whole_call(call):
    """An output's shape depends on no placement."""
    arguments = call.args_schema, call.kwargs_schema
    return call.op, repr(tree_map_only(DTensorSpec, lambda spec: spec.tensor_meta, arguments))


def _remember(owner, name, key_of):
    work_out, known = getattr(owner, name), {}

    def recall(call):
        key = None if _are_we_tracing() else key_of(call)
        if key is None:
            return work_out(call)
        if key not in known:
            known[key] = work_out(call)
        return known[key]

    setattr(owner, name, recall)
