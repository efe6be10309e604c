"""Mixed precision where nothing is sharded, and FSDP would only add copies to every pass."""

import torch
from torch import Tensor, nn

from dtensor_ext._torch_internals import foreach_copy_
from tiletune.model.whole import Model


class MixedPrecision:
    """Copies in the compute dtype take the places of the master weights in the model."""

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
        """The masters may change before the next forward pass, which reads them again."""
        self._are_current = False

    def refresh(self) -> None:
        if self.copies and not self._are_current:
            with torch.no_grad():
                foreach_copy_(self.copies, self._masters)
        self._are_current = True
