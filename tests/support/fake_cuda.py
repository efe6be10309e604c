"""A train step on fake CUDA tensors, which refuse mixed devices and any read of a value."""

from collections import Counter
from contextlib import ExitStack
from types import SimpleNamespace
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd.function import BackwardCFunction
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import GraphExecGroup

from tiletune.builder import model as building
from tiletune.builder.lora import plan_lora
from tiletune.models.common import attention as attention_kernels
from tiletune.models.common.sample_packing import map_tensors
from tiletune.models.registry import tensor_shapes
from tiletune.tools.plan.search import planned_quantization
from tiletune.training.objectives.loss import SUPERVISED
from tiletune.training.train_step import forward_backward, step_inputs

GPU = torch.device("cuda:0")
# What launches other than one kernel. Flash attention's backward sums grouped heads apart.
KERNELS = {
    **dict.fromkeys(("empty", "empty_like", "new_empty", "new_empty_strided", "_unsafe_view"), 0),
    **dict.fromkeys(("slice_backward", "select_backward", "index_add", "_varlen_attn"), 2),
    **dict.fromkeys(("native_layer_norm_backward", "_fused_rms_norm_backward"), 2),
    "_scaled_dot_product_cudnn_attention_backward": 4,
    "_varlen_attn_backward": 6,
    "embedding_dense_backward": 10,
}
TENSORS_PER_KERNEL = 64  # of a cat or a foreach op


class Kernels(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops, self.count = Counter(), 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name = op.overloadpacket.__name__
        if op.namespace != "prim" and not op.is_view:
            self.ops[name] += 1
            tensors = len(args[0]) if args and isinstance(args[0], list) else 1
            self.count += KERNELS.get(name, -(-max(tensors, 1) // TENSORS_PER_KERNEL))
        return op(*args, **(kwargs or {}))


def backward(loss):
    """Autograd's engine wants a real device, so its nodes are called here, the newest first."""
    pending = {loss.grad_fn: {0: torch.ones_like(loss)}}
    with torch.no_grad(), GraphExecGroup():
        while pending:
            node = max(pending, key=lambda node: node._sequence_nr())
            given = pending.pop(node)
            if hasattr(node, "variable"):  # the engine hands a leaf its gradient without a copy
                node.variable.grad = given[0]
                for hook in node.variable._post_accumulate_grad_hooks.values():
                    hook(node.variable)
                continue
            run = node.apply if isinstance(node, BackwardCFunction) else node
            found = run(*map(given.get, range(len(node._input_metadata))))
            found = found if isinstance(found, tuple) else (found,)
            if isinstance(node, BackwardCFunction):  # whose edges are its tensor inputs alone
                found = [
                    g for g, needed in zip(found, node.needs_input_grad, strict=False) if needed
                ]
                edges = [edge for edge in node.next_functions if edge[0]]
            else:
                edges = node.next_functions
            for (earlier, place), gradient in zip(edges, found, strict=True):
                if earlier and gradient is not None:
                    gradient = gradient.sum_to_size(earlier._input_metadata[place].shape)
                    sums = pending.setdefault(earlier, {})
                    sums[place] = sums[place] + gradient if place in sums else gradient


def sdpa_of_an_h100(q, k, v, mask, *, is_causal, scale, enable_gqa):
    """torch asks the driver which kernel to take. On Hopper, that is cuDNN's if it is enabled."""
    assert q.shape[-1] % 8 == 0 and q.dtype == torch.bfloat16 and not enable_gqa and mask is None
    if torch.backends.cuda.cudnn_sdp_enabled():
        kernel = torch.ops.aten._scaled_dot_product_cudnn_attention
        return kernel(q, k, v, None, True, 0.0, is_causal, scale=scale)[0]
    return torch.ops.aten._scaled_dot_product_flash_attention(q, k, v, 0.0, is_causal, scale=scale)[
        0
    ]


def kernels_of(rows, setting, micro):
    """Of one micro-batch's forward and backward pass."""
    config, spec = setting.config, rows.spec
    world = SimpleNamespace(
        device=GPU, tp=1, size=1, mesh={"shard": SimpleNamespace(size=lambda: 1)}
    )
    dtypes = dict.fromkeys(tensor_shapes(spec), torch.bfloat16)
    lora, rounded = (
        plan_lora(config, spec, rows.source.spec),
        planned_quantization(config, rows.source),
    )
    with ExitStack() as stack:
        for owner, name, value in (
            (building, "compute_dtype", lambda *_: torch.bfloat16),
            (attention_kernels, "has_flash_attention", lambda device: device == GPU),
            (attention_kernels, "_cudnn_shapes", set()),
            (F, "scaled_dot_product_attention", sdpa_of_an_h100),
            (torch.Tensor, "backward", backward),
        ):
            stack.enter_context(patch.object(owner, name, value))
        # As in a job, cuDNN is off unless an encoder turns it on.
        stack.enter_context(sdpa_kernel(SDPBackend.FLASH_ATTENTION))
        outline = building.build_on_meta(config, spec, dtypes, lora, world, rounded)
        fake = stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
        model = building.allocate(outline, config, world)
        inputs = step_inputs(model, SUPERVISED, map_tensors(micro, fake.from_tensor), 1.0, setting)
        inputs = map_tensors(inputs, lambda x: torch.empty(x.shape, dtype=x.dtype, device=GPU))
        with Kernels() as kernels:
            assert forward_backward(model, SUPERVISED, inputs).device == GPU
    assert model.gradients.reached == model.trainable.keys()
    return kernels
