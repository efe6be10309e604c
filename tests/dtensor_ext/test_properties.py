"""Random shapes, placements and chains of ops. Hypothesis draws them from a fixed seed."""

from math import prod

import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, Phase, assume, given, settings
from hypothesis import strategies as st
from torch.distributed.tensor import Partial, Replicate, Shard

from dtensor_ext.windows._taps import Axis, rows_read, rows_reading
from tests.dtensor_ext.harness import (
    assert_matches,
    conform,
    distribute,
    fsdp_tp,
    has_windows,
    on_each_layer,
    on_mesh,
    randn,
)

SIZES = st.sampled_from([1, 2, 3, 4, 5, 6, 8, 12])
MODES = {1: ["linear"], 2: ["bilinear", "bicubic"], 3: ["trilinear"]}


def seeded(examples):
    return settings(
        max_examples=examples,
        derandomize=True,
        deadline=None,
        database=None,
        phases=[Phase.generate],  # a failure restarts the ranks, which makes shrinking slow
        suppress_health_check=list(HealthCheck),
    )


def draw_all(strategy, examples):
    """The examples as a list, so that one call takes them all to the ranks."""
    drawn = []
    seeded(examples)(given(strategy)(lambda example: drawn.append(example)))()
    return drawn


def placements(mesh_ndim, ndim, partial=True):
    shards = st.builds(Shard, st.integers(0, ndim - 1))
    single = shards | st.sampled_from([Replicate(), Partial()] if partial else [Replicate()])
    if mesh_ndim == 1:
        return st.tuples(shards) | st.tuples(single)
    return (
        st.tuples(shards, shards) | st.tuples(single, single) | shards.map(lambda s: fsdp_tp(s.dim))
    )


@st.composite
def factorings(draw, elements):
    shape = []
    for _ in range(draw(st.integers(0, 3))):
        shape.append(draw(st.sampled_from([n for n in range(1, 25) if elements % n == 0])))
        elements //= shape[-1]
    return draw(st.permutations([*shape, elements]))


@st.composite
def steps(draw, shape, kinds):
    kind, dim = draw(st.sampled_from(kinds)), draw(st.integers(0, len(shape) - 1))
    if kind == "reshape":
        return kind, draw(factorings(prod(shape)))
    if kind == "split":
        first = draw(st.integers(1, shape[dim]))
        return kind, [first, shape[dim] - first], dim
    if kind == "pad":
        crop = -((shape[dim] - 1) // 2)
        ends = draw(st.lists(st.integers(crop, 4), min_size=2, max_size=2))
        return kind, [0, 0] * (len(shape) - 1 - dim) + ends
    return kind, [2, *(3 if size == 1 else -1 for size in shape)]


def apply(x, kind, *args):
    if kind == "split":
        return torch.cat(x.split(*args)[::-1], args[1])
    return F.pad(x, *args, value=1.5) if kind == "pad" else getattr(x, kind)(*args)


@st.composite
def chains(draw, mesh_ndim, kinds):
    shape = draw(st.lists(SIZES, min_size=1, max_size=4))
    x, chain = torch.empty(shape), []
    for _ in range(draw(st.integers(1, 4))):
        chain.append(draw(steps(x.shape, kinds)))
        x = apply(x, *chain[-1])
    return shape, draw(placements(mesh_ndim, len(shape))), chain


def run_chains(mesh, examples):
    for shape, placed, chain in examples:

        def function(x, chain=chain):
            for step in chain:
                x = apply(x, *step)
            return x

        try:
            conform(function, [randn(*shape)], mesh, [placed], exact=True)
        except Exception as error:
            error.add_note(str(chain))
            raise


@on_each_layer()
@pytest.mark.parametrize(
    "kinds", [["reshape"], ["reshape", "split", "pad", "expand"]], ids="-".join
)
def test_chains_match_plain_torch(ranks, shape, windows, kinds):
    on_mesh(ranks, shape, run_chains, draw_all(chains(len(shape), kinds), 40), windows=windows)


@st.composite
def interpolations(draw, spatial, sizes):
    shape = draw(st.lists(sizes, min_size=spatial, max_size=spatial))
    options = {"mode": draw(st.sampled_from([*MODES[spatial] * 2, "nearest", "nearest-exact"]))}
    if not options["mode"].startswith("nearest"):
        options["align_corners"] = draw(st.booleans())
        options["antialias"] = spatial == 2 and draw(st.booleans())
    if draw(st.booleans()):
        options["size"] = [draw(sizes) for _ in shape]
    else:
        options["scale_factor"] = [(draw(sizes) + draw(st.floats(0.01, 0.99))) / n for n in shape]
    return shape, options


@st.composite
def images(draw, mesh_ndim):
    spatial = draw(st.sampled_from([1, 2, 2, 2, 3]))
    shape, options = draw(interpolations(spatial, st.integers(1, 9 if spatial == 3 else 80)))
    shape = [draw(st.integers(1, 3)), draw(st.sampled_from([1, 3, 5, 18, 35])), *shape]
    dtypes = [torch.float32, torch.float32, torch.float64]
    if not options.get("antialias"):
        dtypes.append(torch.bfloat16)
    dtype, is_channels_last = draw(st.sampled_from(dtypes)), draw(st.booleans())
    placed = draw(placements(mesh_ndim, len(shape), partial=False))
    return shape, dtype, is_channels_last, placed, options


def run_interpolations(mesh, examples):
    for example in examples:
        shape, dtype, is_channels_last, placed, options = example
        full = torch.randn(shape).to(dtype)
        # The strategies promise bits for a contiguous image, which is what a gather returns.
        if is_channels_last and has_windows():
            full = full.movedim(1, -1).contiguous().movedim(-1, 1)
        try:
            actual = F.interpolate(distribute(full, mesh, placed), **options)
            assert_matches(actual, F.interpolate(full, **options), exact=True)
        except Exception as error:
            error.add_note(str(example))
            raise


@on_each_layer()
def test_interpolate_gives_the_bits_of_plain_torch(ranks, shape, windows):
    on_mesh(ranks, shape, run_interpolations, draw_all(images(len(shape)), 50), windows=windows)


def run_with_three_channels(mesh):
    options = {"size": (90, 70), "mode": "bilinear"}
    cases = [((1, n, 13, 12), torch.float32, False, [Shard(1)], options) for n in (3, 5, 6)]
    run_interpolations(mesh, cases)


@on_each_layer([(2,)], [(2,)])
def test_three_channels_which_have_a_kernel_of_their_own_keep_the_bits(ranks, shape, windows):
    on_mesh(ranks, shape, run_with_three_channels, windows=windows)


@seeded(300)
@given(interpolations(2, st.integers(1, 40)), st.sampled_from([torch.float32, torch.float64]))
def test_a_window_holds_every_row_that_the_kernel_reads(call, dtype):
    (rows, columns), options = call
    probe = torch.eye(rows, dtype=dtype).view(rows, 1, rows, 1).repeat(1, 1, 1, columns)
    response = F.interpolate(probe, **options)
    assume(not options.get("antialias") or response.size(3) > 1)  # the handler's special case
    reads = response[:, 0, :, 0] != 0  # [input row, output row]
    outputs = reads.size(1)
    image = torch.zeros(outputs, 1, rows, columns, dtype=dtype, requires_grad=True)
    resized = F.interpolate(image, **options)
    resized.backward(torch.eye(outputs, dtype=dtype).view(outputs, 1, -1, 1).expand_as(resized))
    flows = image.grad[:, 0].abs().sum(-1).t() != 0

    kind = options["mode"].removeprefix("bi")
    kind = f"antialiased {kind}" if options.get("antialias") else kind
    factor = options.get("scale_factor", [None])[0]
    axis = Axis(kind, rows, outputs, options.get("align_corners", False), factor)
    for source, row in reads.nonzero().tolist():
        assert any(source in run for run in rows_read(axis, (range(row, row + 1),)))
    for source, row in flows.nonzero().tolist():
        assert any(row in run for run in rows_reading(axis, (range(source, source + 1),)))
