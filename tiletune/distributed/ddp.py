"""Data parallel training without FSDP: mixed precision, and a buffer for gradient accumulation.

The buffer's address never changes, as CUDA graphs require, and one all-reduce sums all of it.
"""

import weakref
from collections.abc import Mapping
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn

from dtensor_ext._torch_internals import foreach_add_, foreach_copy_
from tiletune.distributed.collectives import all_gather_objects
from tiletune.models.common.model import Model

_ALIGNMENT = 4  # in values. Vectorized kernels need each gradient at an aligned address
# A gradient with _LARGE values is accumulated at once. Smaller ones queue for one foreach kernel.
_LARGE, _MOST_QUEUED_VALUES = 2**19, 2**24


class MixedPrecision:
    """Replaces the model's master weights with copies in the compute dtype."""

    def __init__(self, model: Model, dtype: torch.dtype) -> None:
        self.copies: list[Tensor] = []
        self._masters: list[Tensor] = []
        self._are_current = False
        on_host = set(model.host_weights())
        for module in model.modules():
            for name, weight in list(module.named_parameters(recurse=False)):
                if weight.is_floating_point() and weight.dtype != dtype and weight not in on_host:
                    copy = nn.Parameter(torch.empty_like(weight, dtype=dtype), weight.requires_grad)
                    module.register_parameter(name, copy)
                    self._masters.append(weight)
                    self.copies.append(copy)
        for part in model.children():
            part.register_forward_pre_hook(lambda *_: self.refresh())

    def expire(self) -> None:
        """Makes the next forward pass copy the master weights again."""
        self._are_current = False

    def refresh(self) -> None:
        if self.copies and not self._are_current:
            with torch.no_grad():
                foreach_copy_(self.copies, self._masters)
        self._are_current = True


class GradientBuffer:
    def __init__(self, masters: Mapping[str, Tensor], in_model: Mapping[str, Tensor]) -> None:
        """`in_model` are the tensors that backward reaches: the masters, or their copies."""
        self._masters = masters
        sizes = [-(-master.numel() // _ALIGNMENT) * _ALIGNMENT for master in masters.values()]
        self.flat = next(iter(masters.values())).new_zeros(sum(sizes))
        self.gradients = {
            name: own[: master.numel()].view(master.shape)
            for (name, master), own in zip(masters.items(), self.flat.split(sizes), strict=True)
        }
        self.reached: set[str] = set()  # weights that have had a gradient since `zero`
        self._waiting: dict[str, Tensor] = {}
        self._waiting_values = 0
        for name in masters:
            # A cycle would keep a finished run's memory until the next garbage collection.
            take = partial(GradientBuffer._take, weakref.proxy(self), name)
            in_model[name].register_post_accumulate_grad_hook(take)

    def zero(self) -> None:
        self.flat.zero_()
        for master in self._masters.values():
            master.grad = None
        self.reached, self._waiting, self._waiting_values = set(), {}, 0

    def flush(self) -> None:
        """Accumulates the queued gradients. Call it after each backward pass."""
        if small := self._waiting:
            self._waiting, self._waiting_values = {}, 0
            # A foreach kernel takes one dtype, so they are cast as one tensor.
            joined = torch.cat([own.flatten() for own in small.values()]).to(self.flat.dtype)
            parts = joined.split([own.numel() for own in small.values()])
            foreach_add_([self.gradients[name].view(-1) for name in small], list(parts))

    def finish(self) -> None:
        """Collective. All-reduces the gradients, and sets `grad` on the masters that have one.

        The others keep None, so that AdamW skips them: the encoder after a text-only step, say.
        """
        by_rank = all_gather_objects(bytes(name in self.reached for name in self._masters))
        if len(by_rank) > 1:
            dist.all_reduce(self.flat)
        for (name, master), *reached in zip(self._masters.items(), *by_rank, strict=True):
            master.grad = self.gradients[name] if any(reached) else None

    def _take(self, name: str, parameter: Tensor) -> None:
        gradient, parameter.grad = parameter.grad, None
        assert gradient is not None
        self.reached.add(name)
        if gradient.numel() >= _LARGE:
            self.gradients[name].add_(gradient)
            return
        self._waiting[name] = gradient
        self._waiting_values += gradient.numel()
        if self._waiting_values >= _MOST_QUEUED_VALUES:
            self.flush()
