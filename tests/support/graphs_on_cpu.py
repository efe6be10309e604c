"""A GPU's path on a CPU: stand-ins for the flash kernel and for CUDA graphs, and nothing else."""

from contextlib import ExitStack, contextmanager, nullcontext
from itertools import pairwise
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from tiletune import cuda_graphs
from tiletune.autotune.hardware import GPUS
from tiletune.inference import scheduler
from tiletune.models.common import attention
from tiletune.training import run


def _sequences(
    q, k, cu_q, cu_k, max_q, max_k, causal, scale, window_size_left, window_size_right, **_
):
    """Each one's queries, keys and attention weights, [heads, queries, keys].

    As in the kernel, a window is aligned to the last query and the last key.
    """
    assert cu_q.dtype == cu_k.dtype == torch.int32
    k = k.repeat_interleave(q.shape[1] // k.shape[1], dim=1)
    for own_q, own_k in zip(pairwise(cu_q.tolist()), pairwise(cu_k.tolist()), strict=True):
        queries, keys = slice(*own_q), slice(*own_k)
        scores = torch.einsum("qhc,khc->hqk", q[queries].float(), k[keys].float())
        _, rows, columns = scores.shape
        assert rows <= max_q and columns <= max_k and bool(rows) == bool(columns)
        ahead = torch.arange(columns) - torch.arange(columns - rows, columns)[:, None]
        if causal or window_size_right >= 0:
            assert rows == columns and window_size_right == 0
            scores.masked_fill_(ahead > 0, -torch.inf)
        if window_size_left >= 0:
            scores.masked_fill_(-ahead > window_size_left, -torch.inf)
        yield queries, keys, (scores * scale).softmax(dim=-1)


def _flash_forward(q, k, v, cu_q, cu_k, max_q, max_k, dropout, causal, *_, **options):
    """As the kernel does, it leaves what no sequence covers undefined."""
    output, v = torch.full_like(q, torch.nan), v.repeat_interleave(q.shape[1] // k.shape[1], dim=1)
    for queries, keys, weights in _sequences(q, k, cu_q, cu_k, max_q, max_k, causal, **options):
        output[queries] = torch.einsum("hqk,khc->qhc", weights, v[keys].float())
    return output, torch.zeros(q.shape[1], len(q)), *(torch.zeros(2) for _ in range(3))


def _flash_backward(
    grad, q, k, v, _, __, cu_q, cu_k, max_q, max_k, dropout, causal, *___, **options
):
    group = q.shape[1] // k.shape[1]
    keys_by_head, values_by_head = (x.repeat_interleave(group, dim=1).float() for x in (k, v))
    dq, dk, dv = (torch.full_like(x.float(), torch.nan) for x in (q, keys_by_head, values_by_head))
    for queries, keys, weights in _sequences(q, k, cu_q, cu_k, max_q, max_k, causal, **options):
        own = grad[queries].float()
        dv[keys] = torch.einsum("hqk,qhc->khc", weights, own)
        slopes = weights * torch.einsum("qhc,khc->hqk", own, values_by_head[keys])
        slopes = (slopes - weights * slopes.sum(dim=-1, keepdim=True)) * options["scale"]
        dq[queries] = torch.einsum("hqk,khc->qhc", slopes, keys_by_head[keys])
        dk[keys] = torch.einsum("hqk,qhc->khc", slopes, q[queries].float())
    return dq.to(q.dtype), *(x.unflatten(1, (-1, group)).sum(2).to(k.dtype) for x in (dk, dv))


@contextmanager
def varlen_on_cpu():
    """torch's own `varlen_attn` runs, down to its kernel."""
    with (
        torch.library._scoped_library("aten", "IMPL") as kernels,
        patch.object(attention, "has_flash_attention", lambda _: True),
    ):
        kernels.impl("_flash_attention_forward", _flash_forward, "CPU")
        kernels.impl("_flash_attention_backward", _flash_backward, "CPU")
        yield


class Recording(TorchDispatchMode):
    """Like a CUDA graph, it holds kernels with their addresses, and replays none of our Python."""

    def __init__(self):
        super().__init__()
        self.kernels = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        # These wait for a value from the device, or copy one to it.
        assert not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*op.tags}, (
            op
        )
        assert op is not torch.ops.aten.lift_fresh.default, op
        result = op(*args, **(kwargs or {}))
        if not op.is_view and torch.Tag.inplace_view not in op.tags:
            aliases = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs or {}, result))
            self.kernels.append((op, *aliases))
        return result

    @torch.no_grad()
    def replay(self):
        for op, args, kwargs, result in self.kernels:
            for old, new in zip(tree_leaves(result), tree_leaves(op(*args, **kwargs)), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


class RecordingPool:
    on_stream = staticmethod(nullcontext)

    def __init__(self, device, priority):
        pass

    def capture(self, work):
        with Recording() as recording:
            work()
        return recording.replay


@contextmanager
def graphs_on_cpu():
    """`auto` takes the CPU for an H100, beside which a tiny model is all launches."""
    with ExitStack() as stack:
        stack.enter_context(varlen_on_cpu())
        stack.enter_context(patch.object(run, "hardware_of", lambda _: GPUS["h100"]))
        stack.enter_context(patch.object(scheduler, "is_gpu", lambda _: True))
        stack.enter_context(patch.object(cuda_graphs, "GraphPool", RecordingPool))
        yield
