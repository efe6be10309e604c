from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

from tiletune.parallel.loss import summed_cross_entropy


def compare_with_torch():
    # The vocabulary does not divide among three ranks, and the last chunk is short.
    torch.manual_seed(0)
    vocabulary, rows = 100, 70
    states = torch.randn(rows, 2, requires_grad=True)
    head = torch.randn(vocabulary, 2, requires_grad=True)
    labels = torch.randint(vocabulary, (rows,))
    labels[:2] = torch.tensor([0, vocabulary - 1])
    expected = F.cross_entropy(states.double() @ head.double().T, labels, reduction="sum")
    expected_gradients = torch.autograd.grad(expected / 7, (states, head))

    split = dist.get_world_size() > 1
    if split:
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        head = distribute_tensor(head.detach(), mesh, [Shard(0)]).requires_grad_()
    with patch("tiletune.parallel.loss._CHUNK_LOGITS", 800):
        loss = summed_cross_entropy(states, head, labels)
    (loss / 7).backward()
    torch.testing.assert_close(loss, expected.float())
    gradients = (states.grad, head.grad.full_tensor() if split else head.grad)
    torch.testing.assert_close(gradients, expected_gradients, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("size", [1, 3])
def test_chunked_and_split_loss_equals_torch_cross_entropy(ranks, size):
    ranks(size).run(compare_with_torch)
