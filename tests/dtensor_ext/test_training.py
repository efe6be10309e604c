"""The handlers under FSDP x TP, torch.compile, fake tensors and inference mode."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing._internal.distributed.fake_pg import FakeStore

import dtensor_ext
from tests.dtensor_ext.harness import (
    SLOW,
    assert_matches,
    conform,
    distribute,
    fsdp_tp,
    on_each_layer,
    on_mesh,
    randn,
)
from tests.support.ranks import process_context


class Gated(nn.Module):
    """One column-wise layer makes both halves, so the block splits on TP's dim."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(12, 6)
        self.up, self.down = nn.Linear(6, 16), nn.Linear(8, 6)
        self.gate = nn.Parameter(torch.ones(1))

    def forward(self, tokens):
        value, gate = self.up(self.embed(tokens)).chunk(2, dim=-1)
        return self.down(value * gate.sigmoid()) * self.gate


def train(mesh):
    reference = Gated().double()
    model = copy.deepcopy(reference)
    plan = {
        "embed": RowwiseParallel(input_layouts=Replicate()),
        "up": ColwiseParallel(use_local_output=False),
        "down": RowwiseParallel(),
    }
    fully_shard(parallelize_module(model, mesh["tp"], plan), mesh=mesh["dp"])
    assert model.up.weight.placements == fsdp_tp()
    groups = [
        {"params": [p for p in model.parameters() if p.device_mesh.ndim == ndim]} for ndim in (1, 2)
    ]
    optimizers = [
        torch.optim.AdamW([groups[0] | {"fused": True}, groups[1] | {"foreach": True}], lr=0.1),
        torch.optim.AdamW(reference.parameters(), lr=0.1),
    ]
    for _ in range(3):
        tokens = torch.randint(12, (4, 5))
        model(tokens.chunk(2)[mesh.get_local_rank("dp")]).square().mean().backward()
        reference(tokens).square().mean().backward()
        torch.testing.assert_close(
            dtensor_ext.clip_grad_norm_(model.parameters(), 0.01),
            nn.utils.clip_grad_norm_(reference.parameters(), 0.01),
        )
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    for actual, expected in zip(model.parameters(), reference.parameters(), strict=True):
        assert_matches(actual, expected)
    assert_matches(model.up.weight.reshape(6, 16), reference.up.weight.reshape(6, 16))


def test_fsdp_x_tp_training_matches_one_process(ranks):
    on_mesh(ranks, (2, 2), train)


def rearrange(x):
    first, second = x.split([2, 3])
    x = F.pad(torch.cat([second, first]), (0, 0, 1, 1), value=2.0)
    return x.view(-1, 3).expand(2, -1, -1).sin()


def compile_exchanges(mesh):
    compiled = torch.compile(rearrange, backend="aot_eager", fullgraph=True)
    full = randn(5, 6).requires_grad_()
    tensor = distribute(full, mesh, [Shard(0)]).requires_grad_()
    output, expected = compiled(tensor), rearrange(full)
    assert_matches(output, expected)
    output.backward(distribute(expected, mesh, output.placements))
    expected.backward(expected.detach())
    assert_matches(tensor.grad, full.grad)


def compile_dynamic_lengths(mesh):
    def heads(local):  # [batch, length, 8], the batch sharded
        x = DTensor.from_local(local, mesh, [Shard(0)])
        x = torch.cat(x.view(-1, 2, 4).chunk(2, dim=-1)[::-1], dim=-1)
        return F.pad(x, (1, 0)).expand(2, -1, -1, -1).sin().to_local()

    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(heads, backend=counter, fullgraph=True)
    for length in (5, 7, 10):
        local = randn(3, length, 8).requires_grad_()
        torch._dynamo.mark_dynamic(local, 1)
        output, expected = compiled(local), heads(local)
        torch.testing.assert_close(output, expected)
        grads = [torch.autograd.grad(result.sum(), local) for result in (output, expected)]
        torch.testing.assert_close(*grads)
    assert counter.frame_count == 1


def compile_lost_write(mesh):
    def write(x):
        x.view(-1).add_(1)
        return x

    with pytest.raises(RuntimeError, match="cannot reach the original"):
        torch.compile(write, backend="aot_eager")(distribute(randn(5, 3), mesh, [Shard(0)]))


def compile_around_interpolate(mesh):
    # The compiler turns interpolate into indexing before DTensor sees it, so it must stay eager.
    resize = torch.compiler.disable(lambda x: F.interpolate(x, (9, 9), mode="bilinear"))
    compiled = torch.compile(lambda x: resize(x * 2), backend="aot_eager")
    full = randn(1, 4, 5, 5)
    assert_matches(compiled(distribute(full, mesh, [Shard(2)])), resize(full * 2), exact=True)


@pytest.mark.parametrize(
    "case",
    [compile_exchanges, compile_dynamic_lengths, compile_lost_write, compile_around_interpolate],
)
def test_torch_compile_traces_the_handlers(ranks, case):
    on_mesh(ranks, (2,), case)


def linear_on_sharded_sequence(mesh):
    # matmul flattens [batch, sequence] and views the product back.
    rest = [Replicate()] * (mesh.ndim - 1)
    for length in (8, 5):
        fulls = [randn(2, length, 3), randn(4, 3)]
        for leading in (rest, [Shard(0)] * len(rest)):
            conform(F.linear, fulls, mesh, [(*leading, Shard(1)), (*rest, Replicate())])


@on_each_layer([(2,), (2, 2)], [(2,), (2, 2)] if SLOW else [(2,)])
def test_stock_ops_accept_what_a_view_returns(ranks, shape, windows):
    on_mesh(ranks, shape, linear_on_sharded_sequence, windows=windows)


def finish_special_partials(mesh):
    weight, tokens = randn(6, 4), torch.tensor([[0, 5, 2], [3, 3, 1]])
    for function in [
        lambda w, t: F.embedding(t, w).view(-1, 2),
        lambda w, t: F.pad(w.norm(dim=0), (1, 1), value=-2.0),
        lambda w, t: F.embedding(t, w).split(1)[1],
        lambda w, t: F.embedding(t, w)[:, 1:],
        lambda w, t: torch.cat([F.embedding(t, w), w[None, :3]]),
        lambda w, t: F.pad(F.embedding(t, w), (0, 0, 1, 0)),
        lambda w, t: torch._foreach_mul([w.norm()], -2.0)[0],
    ]:
        sharded = distribute(weight, mesh, [Shard(0)]), distribute(tokens, mesh, [Replicate()])
        assert_matches(function(*sharded), function(weight, tokens))


@on_each_layer([(2,)], [(2,)])
def test_a_pending_norm_or_embedding_is_finished_first(ranks, shape, windows):
    on_mesh(ranks, shape, finish_special_partials, windows=windows)


def infer_without_autograd(mesh):
    def function(x):
        x = F.interpolate(x, (7, 3), mode="bicubic").flatten(2).unflatten(2, (3, 7))
        return F.pad(x.chunk(2, dim=2)[0], (0, 0, 1, 2)).reshape(-1)

    full = randn(1, 2, 5, 4)
    with torch.inference_mode():
        output = function(distribute(full, mesh, [Shard(2)]))
        assert not output.placements[0].is_replicate()
        assert_matches(output, function(full), exact=True)


def test_inference_mode_takes_the_same_path(ranks):
    on_mesh(ranks, (2,), infer_without_autograd)


def run_on_fake_ranks():
    dist.init_process_group("fake", store=FakeStore(), rank=9, world_size=64)
    mesh = init_device_mesh("cpu", (32, 2), mesh_dim_names=("dp", "tp"))
    dp = mesh["dp"]
    dtensor_ext.install()
    with FakeTensorMode():
        table = distribute(torch.empty(1601, 1280), mesh, fsdp_tp())
        resized = dtensor_ext.resize_position_table(table, (80, 80))
        parameters = [
            nn.Parameter(t) for t in (resized, distribute(torch.empty(1), dp, [Shard(0)]))
        ]
        for parameter in parameters:
            parameter.grad = torch.empty_like(parameter)
        norms = [dtensor_ext.clip_grad_norm_(parameters, 1.0, p) for p in (2, "inf")]
    return resized.shape, resized.to_local().shape, [norm.shape for norm in norms]


def test_a_large_mesh_runs_on_fake_tensors():
    with process_context().Pool(1) as pool:
        assert pool.apply(run_on_fake_ranks) == ((6401, 1280), (100, 1280), [(), ()])
