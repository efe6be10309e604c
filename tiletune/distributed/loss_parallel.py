"""Fused LM head and cross-entropy, with loss parallelism over a vocabulary that TP may shard.

The gradients are computed together with the loss, so no logits are saved for backward.
"""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from tiletune.distributed.shards import local_slices

# Logits held at once: 256 MiB, or about 500 tokens with Llama's vocabulary.
CHUNK_LOGITS = 2**26
# A vocabulary block has 4 * hidden_size entries, and at least _MIN_BLOCK. That makes the running
# sums between blocks cheap beside the logits.
_BLOCK_PER_CHANNEL, _MIN_BLOCK = 4, 2048
BLOCK_LOGITS = 2**24  # the fewest logits in a block on a GPU
_SUMMED_ENTRIES = 2**14

_Group = dist.ProcessGroup | None


def summed_cross_entropy(states: Tensor, head: Tensor, labels: Tensor) -> Tensor:
    """states [tokens, hidden_size]; head [vocabulary, hidden_size], plain or Shard(0) under TP.

    A token with a negative label is padding, and has no loss.
    """
    head, shard = _local_shard(head, labels)
    losses, gradients = _loss_and_gradients(states, head, shard, _trains(states), _trains(head))
    attached: Tensor = _KnownGradients.apply(states, head, losses.sum(), gradients)
    return attached


def cross_entropies(states: Tensor, head: Tensor, labels: Tensor) -> Tensor:
    """Per-token losses, [tokens], for an objective that does not simply sum them."""
    head, shard = _local_shard(head, labels)
    if _trains(head):
        attached = _RecomputedLoss.apply(states, head, shard)
    else:
        found = _loss_and_gradients(states, head, shard, _trains(states), head_trains=False)
        attached = _KnownGradients.apply(states, head, *found)
    losses: Tensor = attached.flatten()
    return losses


def vocabulary_block(hidden_size: int) -> int:
    """The smallest number of vocabulary entries that a frozen head computes logits for at once."""
    return max(_BLOCK_PER_CHANNEL * hidden_size, _MIN_BLOCK)


class _Shard(NamedTuple):
    labels: Tensor  # relative to the shard's first token id
    counted: Tensor  # [tokens, 1] False for padding
    group: _Group
    size: int  # the largest shard's, so that all ranks use the same chunk size


def _local_shard(head: Tensor, labels: Tensor) -> tuple[Tensor, _Shard]:
    counted = (labels >= 0).unsqueeze(1)
    if not isinstance(head, DTensor):
        return head, _Shard(labels, counted, None, len(head))
    group, first = head.device_mesh.get_group(), local_slices(head)[0].start
    return head.to_local(), _Shard(labels - first, counted, group, -(-len(head) // group.size()))


def _trains(tensor: Tensor) -> bool:
    return torch.is_grad_enabled() and tensor.requires_grad


@torch.no_grad()
def _loss_and_gradients(
    states: Tensor,
    head: Tensor,
    shard: _Shard,
    states_train: bool,
    head_trains: bool,
    weights: Tensor | None = None,
) -> tuple[Tensor, tuple[Tensor | None, Tensor | None]]:
    """The losses, [tokens, 1], and their sum's gradients. `weights` needs a trained head."""
    labels, counted, group, shard_size = shard
    weights = counted if weights is None else weights * counted
    block = vocabulary_block(states.shape[1])
    if states.is_cuda:  # a GPU gains more from fewer kernels than from blocks that fit a cache
        block = max(block, BLOCK_LOGITS // max(len(states), 1))
    chunk = max(CHUNK_LOGITS // (shard_size if head_trains else min(block, shard_size)), 1)
    states_grad = torch.empty_like(states) if states_train else None
    # One matmul accumulates in fp32 by itself. A sum over several chunks needs an fp32 buffer.
    sum_dtype = torch.float32 if len(states) > chunk else head.dtype
    head_grad = torch.zeros_like(head, dtype=sum_dtype) if head_trains else None
    losses = states.new_empty(len(states), 1, dtype=torch.float32)
    for span in (slice(start, start + chunk) for start in range(0, len(states), chunk)):
        chunk_grad = None if states_grad is None else states_grad[span]
        inputs = states[span], head, labels[span], group, chunk_grad
        if head_grad is None:
            losses[span] = _frozen_head_loss(*inputs, block)
        else:
            losses[span] = _trained_head_loss(*inputs, head_grad, weights[span])
    if states_grad is not None:
        _all_reduce(states_grad.masked_fill_(~counted, 0), group)
    return losses.masked_fill_(~counted, 0), (states_grad, head_grad)


class _RecomputedLoss(torch.autograd.Function):
    """Recomputes the logits in backward, since the head's gradient needs each token's weight."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, head: Tensor, shard: _Shard) -> Tensor:
        ctx.save_for_backward(states, head)
        ctx.shard = shard
        return _loss_and_gradients(states, head, shard, states_train=False, head_trains=False)[0]

    @staticmethod
    def backward(ctx: Any, weights: Tensor) -> tuple[Tensor | None, ...]:
        states, head = ctx.saved_tensors
        states_train = ctx.needs_input_grad[0]
        _, gradients = _loss_and_gradients(states, head, ctx.shard, states_train, True, weights)
        return *gradients, None


class _KnownGradients(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, states: Tensor, head: Tensor, loss: Tensor, gradients: tuple[Tensor | None, ...]
    ) -> Tensor:
        ctx.gradients = gradients
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, loss_grad: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        return *(None if g is None else g.mul_(loss_grad) for g in gradients), None, None


def _trained_head_loss(
    states: Tensor,
    head: Tensor,
    labels: Tensor,
    group: _Group,
    states_grad: Tensor | None,
    head_grad: Tensor,
    weights: Tensor,
) -> Tensor:
    """The head's gradient needs each token's full softmax, so a chunk has few tokens."""
    logits = (states @ head.T).float()
    columns, held = _locate(labels, len(head))
    peak = _all_reduce(logits.amax(dim=1, keepdim=True), group, dist.ReduceOp.MAX)
    label_logit = logits.sub_(peak).gather(1, columns) * held
    sums = torch.stack([logits.exp_().sum(dim=1, keepdim=True), label_logit])
    total, label_logit = _all_reduce(sums, group)
    logits.mul_(weights / total).scatter_add_(1, columns, -held.float() * weights)
    logits_grad = logits.to(head.dtype)
    if states_grad is not None:
        torch.mm(logits_grad, head, out=states_grad)
    if head_grad.dtype == states.dtype:
        head_grad.addmm_(logits_grad.T, states)
    else:
        parts = head_grad.split(_SUMMED_ENTRIES), logits_grad.T.split(_SUMMED_ENTRIES)
        for own_grad, own_logits in zip(*parts, strict=True):
            own_grad += own_logits @ states
    return torch.sub(torch.log(total), label_logit)


def _frozen_head_loss(
    states: Tensor,
    head: Tensor,
    labels: Tensor,
    group: _Group,
    states_grad: Tensor | None,
    block_size: int,
) -> Tensor:
    """An online softmax over blocks of the vocabulary, as in flash attention.

    The sums leave out the label. Subtracting it afterwards would lose a well-predicted token's
    gradient to bf16's rounding.
    """
    peak = states.new_full((len(states), 1), torch.finfo(torch.float32).min, dtype=torch.float32)
    rivals = torch.zeros_like(peak)  # the sum of exp(logit - peak) over all but the label
    pull = torch.zeros_like(peak)  # [tokens, hidden_size] head vectors, weighted by those terms
    columns, held = _locate(labels, len(head))
    blocks = head.split(block_size)
    # [blocks, tokens, 1] -inf in the block that holds the label, to mask it out
    indices = torch.arange(len(blocks), device=head.device).view(-1, 1, 1)
    own = held & (columns // block_size == indices)
    penalties = torch.zeros_like(own, dtype=torch.float32).masked_fill_(own, -torch.inf)
    for block, column, penalty in zip(blocks, columns % block_size * own, penalties, strict=True):
        logits = (states @ block.T).float().scatter_add_(1, column, penalty)
        earlier_peak, peak = peak, torch.maximum(peak, logits.amax(dim=1, keepdim=True))
        kept = (earlier_peak - peak).exp_()
        rivals = torch.addcmul(logits.sub_(peak).exp_().sum(dim=1, keepdim=True), rivals, kept)
        if states_grad is not None:
            pull = torch.addcmul(logits.to(head.dtype) @ block, pull, kept)
        del logits  # before the next block's are made

    label_vectors = head.index_select(0, columns.flatten()).float().mul_(held)
    highest = _all_reduce(peak.clone(), group, dist.ReduceOp.MAX)
    kept = (peak - highest).exp_()
    sums = torch.stack([rivals * kept, (states * label_vectors).sum(dim=1, keepdim=True)])
    rivals, label_logit = _all_reduce(sums, group)
    odds_against = highest - label_logit + rivals.log()  # as a logarithm
    if states_grad is not None:
        states_grad.copy_(pull.mul_(kept / rivals).sub_(label_vectors).mul_(odds_against.sigmoid()))
    return torch.logaddexp(odds_against, torch.zeros_like(odds_against))


def _locate(labels: Tensor, vocab_size: int) -> tuple[Tensor, Tensor]:
    """Each label's column, clamped to this shard, and whether the shard holds it. [tokens, 1]."""
    columns = labels.clamp(0, vocab_size - 1)
    return columns.unsqueeze(1), (columns == labels).unsqueeze(1)


def _all_reduce(x: Tensor, group: _Group, op: Any = dist.ReduceOp.SUM) -> Tensor:
    if group is not None:
        dist.all_reduce(x, op, group=group)
    return x
