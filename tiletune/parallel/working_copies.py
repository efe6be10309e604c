"""Mixed precision on a lone rank, where FSDP would add work to every pass and shard nothing."""

from functools import partial

import torch
from torch import Tensor, nn

from dtensor_ext._torch_internals import foreach_copy_
from tiletune.model.whole import Model


class WorkingCopies:
    """They take the weights' places in the model, and hand each gradient on to their weight."""

    def __init__(self, model: Model, dtype: torch.dtype) -> None:
        self.copies: list[Tensor] = []
        self._weights: list[Tensor] = []
        self._are_current = False
        on_host = set(model.host_weights())
        for module in model.modules():
            for name, weight in list(module.named_parameters(recurse=False)):
                if weight.is_floating_point() and weight.dtype != dtype and weight not in on_host:
                    module.register_parameter(name, self._copy_of(weight, dtype))
        for part in model.children():
            part.register_forward_pre_hook(self._refresh)

    def expire(self) -> None:
        """The weights may change before the next forward pass, which reads them again."""
        self._are_current = False

    def _copy_of(self, weight: nn.Parameter, dtype: torch.dtype) -> nn.Parameter:
        copy = nn.Parameter(torch.empty_like(weight, dtype=dtype), weight.requires_grad)
        if weight.requires_grad:
            copy.register_post_accumulate_grad_hook(partial(_move_gradient, weight))
        self._weights.append(weight)
        self.copies.append(copy)
        return copy

    def _refresh(self, *_: object) -> None:
        if self.copies and not self._are_current:
            with torch.no_grad():
                foreach_copy_(self.copies, self._weights)
        self._are_current = True


def _move_gradient(weight: Tensor, copy: Tensor) -> None:
    """Micro-batches are summed in the weight's fp32."""
    gradient, copy.grad = copy.grad, None
    assert gradient is not None
    if weight.grad is None:
        weight.grad = gradient.to(weight.dtype)
    else:
        weight.grad.add_(gradient)
