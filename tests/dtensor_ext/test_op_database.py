"""The samples of torch's own op database, each sharded on each of its dims."""

import importlib
import pickle
from functools import partial
from operator import attrgetter

import pytest
import torch
from torch.distributed.tensor import Partial, Replicate, Shard
from torch.utils._pytree import tree_flatten, tree_unflatten

from tests.dtensor_ext.harness import (
    SLOW,
    as_list,
    assert_matches,
    distribute,
    fsdp_tp,
    on_each_layer,
    on_mesh,
)
from tests.support.ranks import process_context

NAMES = [
    "nn.functional.interpolate",
    "nn.functional.pad",
    "constant_pad_nd",
    "split",
    "split_with_sizes",
    "split_with_sizes_copy",
    "unsafe_split",
    "chunk",
    "unsafe_chunk",
    "cat",
    "narrow",
    "expand",
    "expand_as",
    "view",
    "view_as",
    "reshape",
    "reshape_as",
    "flatten",
    "unflatten",
    "ravel",
    "new_empty_strided",
    "_foreach_mul",
    "_foreach_div",
]
OTHER_KERNELS = {"area", "reflect", "replicate", "replicate_negative", "circular"}


def read_samples():
    database = importlib.import_module("torch.testing._internal.common_methods_invocations")
    torch.manual_seed(0)
    samples = {name: [] for name in NAMES}
    for op in (*database.op_db, *database.foreach_binary_op_db):
        if op.name in samples and op.variant_test_name not in OTHER_KERNELS:
            options = {"num_input_tensors": [3]} if op.name.startswith("_foreach") else {}
            for sample in op.sample_inputs("cpu", torch.float64, **options):
                kwargs = {k: v for k, v in sample.kwargs.items() if k != "disable_fastpath"}
                samples[op.name].append(((sample.input, *sample.args), kwargs))
    return pickle.dumps(samples)


@pytest.fixture(scope="module")
def samples():
    """Read in another process, because importing the database changes torch's global settings."""
    with process_context().Pool(1) as pool:
        return pickle.loads(pool.apply(read_samples))


def call(name, args, kwargs):
    if name == "new_empty_strided":
        return args[0].new_empty_strided(*args[1:], **kwargs).zero_()
    owner = torch.Tensor if name.startswith(("view", "expand", "reshape_as")) else torch
    return attrgetter(name)(owner)(*args, **kwargs)


def run_samples(mesh, samples):
    count = 0
    for name in NAMES:
        assert samples[name], name
        for index, (args, kwargs) in enumerate(samples[name]):
            leaves, structure = tree_flatten(args)
            expected = as_list(call(name, args, kwargs))
            for dim in (-1, *range(leaves[0].ndim)) if mesh.ndim == 1 else [index]:
                placed = map(partial(place, mesh=mesh, dim=dim), leaves)
                try:
                    outputs = as_list(call(name, tree_unflatten(placed, structure), kwargs))
                    for output, reference in zip(outputs, expected, strict=True):
                        assert_matches(output, reference)
                except Exception as error:
                    error.add_note(f"{name}, sample {index}, dim {dim}: {args[1:]}, {kwargs}")
                    raise
                count += 1
    return count


def place(leaf, mesh, dim):
    """Sharded on `dim`, or Partial for -1."""
    if not isinstance(leaf, torch.Tensor) or not leaf.is_floating_point():
        return leaf
    if dim < 0 or leaf.ndim == 0:
        return distribute(leaf, mesh, [Partial() if dim < 0 else Replicate()] * mesh.ndim)
    dim %= leaf.ndim
    return distribute(leaf, mesh, [Shard(dim)] if mesh.ndim == 1 else fsdp_tp(dim))


@on_each_layer([(2,), (2, 2)], [(2,), (2, 2)] if SLOW else [])
def test_samples_match_plain_torch(ranks, samples, shape, windows):
    calls = on_mesh(ranks, shape, run_samples, samples, windows=windows)[0]
    print(f"{sum(map(len, samples.values()))} samples, {calls} calls")
