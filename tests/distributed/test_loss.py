from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.tensor import DTensor, Shard, distribute_tensor, init_device_mesh

from tiletune.distributed.loss_parallel import summed_cross_entropy

# On three ranks the shards differ in size, and the last block of each has one token or none.
small_pieces = patch.multiple("tiletune.distributed.loss_parallel", CHUNK_LOGITS=800, _MIN_BLOCK=11)


def split_over_ranks(head):
    if dist.get_world_size() == 1:
        return head.detach().clone()
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    return distribute_tensor(head.detach(), mesh, [Shard(0)])


@small_pieces
def compare_with_torch(states_train, head_trains, spread):
    torch.manual_seed(0)
    vocabulary, rows = 100, 170
    states = torch.randn(rows, 2, requires_grad=True)
    head = (spread * torch.randn(vocabulary, 2)).requires_grad_()
    labels = torch.arange(rows) % vocabulary
    expected = F.cross_entropy(states.double() @ head.double().T, labels, reduction="sum")
    expected_gradients = torch.autograd.grad(expected / 7, (states, head))

    head = split_over_ranks(head).requires_grad_(head_trains)
    loss = summed_cross_entropy(states.requires_grad_(states_train), head, labels)
    torch.testing.assert_close(loss, expected.float())
    assert loss.requires_grad == (states_train or head_trains)
    if loss.requires_grad:
        (loss / 7).backward()
    for leaf, wanted in zip((states, head), expected_gradients, strict=True):
        if leaf.requires_grad:
            gradient = leaf.grad.full_tensor() if isinstance(leaf, DTensor) else leaf.grad
            torch.testing.assert_close(gradient, wanted, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("states_train", [True, False])
@pytest.mark.parametrize("head_trains", [True, False])
@pytest.mark.parametrize("spread", [1, 50], ids=["mild", "exp would overflow"])
def test_chunked_and_split_loss_equals_torch_cross_entropy(
    ranks, size, states_train, head_trains, spread
):
    ranks(size).run(compare_with_torch, states_train, head_trains, spread)


@small_pieces
@pytest.mark.parametrize("confidence", [0, 1.5], ids=["untrained", "memorized"])
def test_in_bf16_a_frozen_head_gives_gradients_as_accurate_as_torch(confidence):
    torch.manual_seed(0)
    head, labels = (0.4 * torch.randn(1000, 64)).bfloat16(), torch.randint(1000, (200,))
    states = (0.3 * torch.randn(200, 64) + confidence * head[labels]).bfloat16().requires_grad_()
    exact = states.detach().double().requires_grad_()
    F.cross_entropy(exact @ head.double().T, labels, reduction="sum").backward()

    def error(loss):
        [gradient] = torch.autograd.grad(loss, states)
        return ((gradient - exact.grad).norm(dim=1) / exact.grad.norm(dim=1)).mean()

    plain = F.cross_entropy((states @ head.T).float(), labels, reduction="sum")
    assert error(summed_cross_entropy(states, head, labels)) <= error(plain)


@pytest.mark.parametrize("head_trains", [True, False])
def test_a_weight_that_is_not_finite_reaches_the_loss(head_trains):
    head = torch.ones(10, 2).index_fill_(0, torch.tensor(7), torch.nan).requires_grad_(head_trains)
    assert summed_cross_entropy(torch.ones(1, 2), head, torch.tensor([3])).isnan()


@patch("tiletune.distributed.loss_parallel.CHUNK_LOGITS", 50)
def test_in_bf16_a_trained_heads_gradient_does_not_drift_over_many_chunks():
    states, labels = torch.ones(1000, 2).bfloat16(), torch.zeros(1000, dtype=torch.long)
    head = torch.zeros(50, 2).bfloat16().requires_grad_()
    summed_cross_entropy(states, head, labels).backward()
    assert head.grad[0, 0].item() == pytest.approx(1000 * (1 / 50 - 1), rel=2**-7)
