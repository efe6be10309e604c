"""Cross-entropy straight from the final states, in chunks, over a vocabulary that may be split."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from checkpoint.shards import local_box

# Logits held at once: 256 MiB, or about 500 rows of Llama's vocabulary.
_CHUNK_LOGITS = 2**26


def summed_cross_entropy(states: Tensor, head: Tensor, labels: Tensor) -> Tensor:
    """states [rows, width]; head [vocabulary, width], plain or Shard(0) over the TP group."""
    group, first_token, shards = None, 0, 1
    vocabulary = len(head)
    if isinstance(head, DTensor):
        group, first_token = head.device_mesh.get_group(), local_box(head)[0].start
        head, shards = head.to_local(), group.size()
    chunk = max(_CHUNK_LOGITS * shards // vocabulary, 1)
    loss: Tensor = _CrossEntropy.apply(
        states, head, labels - first_token, chunk, group, torch.is_grad_enabled()
    )
    return loss


class _CrossEntropy(torch.autograd.Function):
    """Finds the gradients in forward, while a chunk's logits exist, so none is kept or redone."""

    @staticmethod
    def forward(
        ctx: Any,
        states: Tensor,
        head: Tensor,
        labels: Tensor,
        chunk: int,
        group: dist.ProcessGroup | None,
        training: bool,
    ) -> Tensor:
        needs_states, needs_head = (training and needed for needed in ctx.needs_input_grad[:2])
        states_grad = torch.empty_like(states) if needs_states else None
        head_grad = torch.zeros_like(head) if needs_head else None
        loss = states.new_zeros((), dtype=torch.float32)
        for rows in (slice(start, start + chunk) for start in range(0, len(states), chunk)):
            logits = (states[rows] @ head.T).float()
            loss += _turn_into_gradient(logits, labels[rows], group)
            logits_grad = logits.to(head.dtype)
            if states_grad is not None:
                torch.mm(logits_grad, head, out=states_grad[rows])
            if head_grad is not None:
                head_grad.addmm_(logits_grad.T, states[rows])
            del logits, logits_grad  # before the next chunk is made
        if states_grad is not None and group is not None:
            dist.all_reduce(states_grad, group=group)
        ctx.gradients = states_grad, head_grad
        return loss

    @staticmethod
    def backward(ctx: Any, loss_grad: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        return *(None if g is None else g.mul_(loss_grad) for g in gradients), *[None] * 4


def _turn_into_gradient(logits: Tensor, labels: Tensor, group: dist.ProcessGroup | None) -> Tensor:
    """Overwrite logits with softmax minus one-hot, and return the summed loss."""
    held = ((labels >= 0) & (labels < logits.shape[1])).unsqueeze(1).float()
    columns = labels.clamp(0, logits.shape[1] - 1).unsqueeze(1)
    peak = logits.amax(dim=1, keepdim=True)
    if group is not None:
        dist.all_reduce(peak, dist.ReduceOp.MAX, group=group)
    label_logit = logits.sub_(peak).gather(1, columns) * held
    sums = torch.stack([logits.exp_().sum(dim=1, keepdim=True), label_logit])
    if group is not None:
        dist.all_reduce(sums, group=group)
    logits.div_(sums[0]).scatter_add_(1, columns, -held)
    return (sums[0].log() - sums[1]).sum()
