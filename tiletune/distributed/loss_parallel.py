"""Cross-entropy straight from the final states, over a vocabulary that may be split.

The gradients are found along with the loss, while its logits exist, so none is kept.
"""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from tiletune.distributed.shards import local_slices

# Logits held at once: 256 MiB, or about 500 rows of Llama's vocabulary.
CHUNK_LOGITS = 2**26
# A block of the vocabulary has this many tokens per channel of the states, and no fewer than the
# minimum. Carrying sums from block to block then costs little beside the logits.
_BLOCK_PER_CHANNEL, _MIN_BLOCK = 4, 2048
BLOCK_LOGITS = 2**24  # on a GPU, a block has at least so many
_SUMMED_ROWS = 2**14

_Group = dist.ProcessGroup | None


def summed_cross_entropy(states: Tensor, head: Tensor, labels: Tensor) -> Tensor:
    """states [rows, hidden_size]; head [vocabulary, hidden_size], plain or Shard(0) under TP.

    A row with a negative label is padding, and has no loss.
    """
    head, shard = _local_shard(head, labels)
    losses, gradients = _read(states, head, shard, _trains(states), _trains(head))
    attached: Tensor = _KnownGradients.apply(states, head, losses.sum(), gradients)
    return attached


def cross_entropies(states: Tensor, head: Tensor, labels: Tensor) -> Tensor:
    """[rows], for a loss that is not their plain sum."""
    head, shard = _local_shard(head, labels)
    if _trains(head):
        attached = _ReadAgain.apply(states, head, shard)
    else:
        found = _read(states, head, shard, _trains(states), head_trains=False)
        attached = _KnownGradients.apply(states, head, *found)
    losses: Tensor = attached.flatten()
    return losses


def vocabulary_block(hidden_size: int) -> int:
    """How many of a frozen head's rows are read at once, at the least."""
    return max(_BLOCK_PER_CHANNEL * hidden_size, _MIN_BLOCK)


class _Shard(NamedTuple):
    labels: Tensor  # counted from its first token
    counted: Tensor  # [rows, 1] False for padding
    group: _Group
    size: int  # of the largest. The ranks must cut the same chunks


def _local_shard(head: Tensor, labels: Tensor) -> tuple[Tensor, _Shard]:
    counted = (labels >= 0).unsqueeze(1)
    if not isinstance(head, DTensor):
        return head, _Shard(labels, counted, None, len(head))
    group, first = head.device_mesh.get_group(), local_slices(head)[0].start
    return head.to_local(), _Shard(labels - first, counted, group, -(-len(head) // group.size()))


def _trains(tensor: Tensor) -> bool:
    return torch.is_grad_enabled() and tensor.requires_grad


@torch.no_grad()
def _read(
    states: Tensor,
    head: Tensor,
    shard: _Shard,
    states_train: bool,
    head_trains: bool,
    weights: Tensor | None = None,
) -> tuple[Tensor, tuple[Tensor | None, Tensor | None]]:
    """The losses, [rows, 1], and the gradients of their sum, by `weights` if the head trains."""
    labels, counted, group, shard_size = shard
    weights = counted if weights is None else weights * counted
    block = vocabulary_block(states.shape[1])
    if states.is_cuda:  # which has no cache to stay within, and pays for each kernel
        block = max(block, BLOCK_LOGITS // max(len(states), 1))
    chunk = max(CHUNK_LOGITS // (shard_size if head_trains else min(block, shard_size)), 1)
    states_grad = torch.empty_like(states) if states_train else None
    # One chunk's product is summed in fp32 by its kernel. Several need a sum of their own.
    sum_dtype = torch.float32 if len(states) > chunk else head.dtype
    head_grad = torch.zeros_like(head, dtype=sum_dtype) if head_trains else None
    losses = states.new_empty(len(states), 1, dtype=torch.float32)
    for rows in (slice(start, start + chunk) for start in range(0, len(states), chunk)):
        own = (
            states[rows],
            head,
            labels[rows],
            group,
            None if states_grad is None else states_grad[rows],
        )
        if head_grad is None:
            losses[rows] = _by_blocks(*own, block)
        else:
            losses[rows] = _at_once(*own, head_grad, weights[rows])
    if states_grad is not None:
        _all_reduce(states_grad.masked_fill_(~counted, 0), group)
    return losses.masked_fill_(~counted, 0), (states_grad, head_grad)


class _ReadAgain(torch.autograd.Function):
    """The head's gradient mixes the rows, so it must wait until their weights are known."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, head: Tensor, shard: _Shard) -> Tensor:
        ctx.save_for_backward(states, head)
        ctx.shard = shard
        return _read(states, head, shard, states_train=False, head_trains=False)[0]

    @staticmethod
    def backward(ctx: Any, weights: Tensor) -> tuple[Tensor | None, ...]:
        states, head = ctx.saved_tensors
        return *_read(states, head, ctx.shard, ctx.needs_input_grad[0], True, weights)[1], None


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


def _at_once(
    states: Tensor,
    head: Tensor,
    labels: Tensor,
    group: _Group,
    states_grad: Tensor | None,
    head_grad: Tensor,
    weights: Tensor,
) -> Tensor:
    """The head's gradient needs each row's whole softmax, so a chunk has few rows."""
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
        parts = head_grad.split(_SUMMED_ROWS), logits_grad.T.split(_SUMMED_ROWS)
        for own_grad, own_logits in zip(*parts, strict=True):
            own_grad += own_logits @ states
    return torch.sub(torch.log(total), label_logit)


def _by_blocks(
    states: Tensor,
    head: Tensor,
    labels: Tensor,
    group: _Group,
    states_grad: Tensor | None,
    block_size: int,
) -> Tensor:
    """A frozen head is read once, block by block, with a running softmax as in flash attention.

    The sums cover the label's rivals and not the label. Subtracting it afterwards would leave a
    well-predicted token's gradient to bf16's rounding.
    """
    peak = states.new_full((len(states), 1), torch.finfo(torch.float32).min, dtype=torch.float32)
    rivals = torch.zeros_like(peak)  # the sum of exp(logit - peak)
    pull = torch.zeros_like(peak)  # [rows, hidden_size] the same sum, over the head's rows
    columns, held = _locate(labels, len(head))
    blocks = head.split(block_size)
    # [blocks, rows, 1] each label's column in its own block, and -inf to add there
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

    label_rows = head.index_select(0, columns.flatten()).float().mul_(held)
    highest = _all_reduce(peak.clone(), group, dist.ReduceOp.MAX)
    kept = (peak - highest).exp_()
    sums = torch.stack([rivals * kept, (states * label_rows).sum(dim=1, keepdim=True)])
    rivals, label_logit = _all_reduce(sums, group)
    odds_against = highest - label_logit + rivals.log()  # as a logarithm
    if states_grad is not None:
        states_grad.copy_(pull.mul_(kept / rivals).sub_(label_rows).mul_(odds_against.sigmoid()))
    return torch.logaddexp(odds_against, torch.zeros_like(odds_against))


def _locate(labels: Tensor, tokens: int) -> tuple[Tensor, Tensor]:
    """Each label's column among so many tokens, and whether it is really there. Both [rows, 1]."""
    columns = labels.clamp(0, tokens - 1)
    return columns.unsqueeze(1), (columns == labels).unsqueeze(1)


def _all_reduce(x: Tensor, group: _Group, op: Any = dist.ReduceOp.SUM) -> Tensor:
    if group is not None:
        dist.all_reduce(x, op, group=group)
    return x
