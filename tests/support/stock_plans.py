"""Lets the tests' ranks share what DTensor works out by torch's own rules.

Every rank plans the same calls, and again after each resize, which empties DTensor's caches. That
is nothing to a real run, but a sixth of the tests' time. No plan of dtensor_ext's is kept, and
commands that the tests start as processes of their own use none of this.
"""

import fcntl
import hashlib
import pickle
from copy import copy
from functools import cache, partial

from torch.distributed._functional_collectives import _are_we_tracing
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._dtensor_spec import DTensorSpec
from torch.distributed.tensor._op_schema import OutputSharding
from torch.utils._pytree import tree_leaves, tree_map_only

from dtensor_ext._torch_internals import is_special_partial
from dtensor_ext.strategies._torch_internals import Strategy

_PROPAGATOR = DTensor._op_dispatcher.sharding_propagator


def share_stock_plans(folder):
    for name, shared in (
        ("propagate_op_sharding_non_cached", _plan),
        ("_propagate_tensor_meta_non_cached", _output_shapes),
    ):
        setattr(_PROPAGATOR, name, partial(shared, folder, getattr(_PROPAGATOR, name)))


def _plan(folder, plan, call):
    rule = _PROPAGATOR.op_single_dim_strategy_funcs.get(call.op)
    rule = rule or _PROPAGATOR.op_strategy_funcs.get(call.op)
    arguments = _arguments(call)
    meshes = {spec.mesh for spec in _specs(arguments)}
    # Without a rule, an op is planned from its parts, and some of those may be ours.
    if rule is None or isinstance(rule, Strategy) or len(meshes) != 1 or _are_we_tracing():
        return plan(call)

    own = cache(partial(plan, call))

    def outputs():
        return [_on_mesh(None, own().output_spec)] if _can_be_shared(own()) else []

    known = _once(folder, ("plan", call.op, arguments), outputs)
    return OutputSharding(_on_mesh(*meshes, *known)) if known else own()


def _can_be_shared(plan):
    """Changed arguments differ between ranks, and pickle loses a norm's order or a mask."""
    placements = (p for spec in _specs(plan.output_spec) for p in spec.placements)
    return not plan.needs_redistribute and not any(map(is_special_partial, placements))


def _specs(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, DTensorSpec)]


def _output_shapes(folder, infer, call):
    if _are_we_tracing():
        return infer(call)
    wholes = tree_map_only(DTensorSpec, lambda spec: spec.tensor_meta, _arguments(call))
    return _once(folder, ("shapes", call.op, wholes), partial(infer, call))


def _arguments(call):
    """Without AdamW's rate, which changes in every step."""
    return call.args_schema, {**call.kwargs_schema, "lr": None}


def _on_mesh(mesh, specs):
    def moved(spec):
        spec = copy(spec)
        spec.mesh = mesh
        return spec

    return tree_map_only(DTensorSpec, moved, specs)


def _once(folder, key, work):
    with (folder / hashlib.sha256(repr(key).encode()).hexdigest()).open("a+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        file.seek(0)
        if not (stored := file.read()):
            file.write(stored := pickle.dumps(work()))
    return pickle.loads(stored)
