"""Low-rank adapters on linear layers."""

from collections.abc import Collection, Iterable

import torch
from torch import Tensor, nn

from checkpoint.adapter.lora import LoraLayers, LowRank
from tiletune.model.whole import Model

_ATTENTION = {"q_proj": "q_proj", "k_proj": "k_proj", "v_proj": "v_proj", "output_proj": "o_proj"}
# From the last part of a layer's name to its name in lora.targets.
_TARGET_NAMES = {
    "encoder": {**_ATTENTION, "w1": "fc1", "w2": "fc2"},
    "decoder": {**_ATTENTION, "w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"},
    "projector": dict.fromkeys(("projector", "w1", "w2"), "multi_modal_projector"),
}


class AddedLinear(nn.Module):
    """One kernel multiplies, scales and adds in place."""

    def __init__(self, in_features: int, out_features: int, scale: float) -> None:
        super().__init__()
        self.scale = scale
        self.weight = nn.Parameter(torch.empty(out_features, in_features))

    def forward(self, x: Tensor, total: Tensor) -> Tensor:
        return total.addmm_(x, self.weight.T, alpha=self.scale)


class LoraLinear(nn.Module):
    """Three linear layers, which TP splits like any other. torchtune's is not one."""

    def __init__(self, base: nn.Linear, update: LowRank, dropout: float) -> None:
        super().__init__()
        self.base = base
        self.dropout = nn.Dropout(dropout)
        self.lora_a = nn.Linear(base.in_features, update.rank, bias=False)
        self.lora_b = AddedLinear(update.rank, base.out_features, update.scale)

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.lora_b(self.lora_a(self.dropout(x)), self.base(x))
        return output


def choose_layers(names: Iterable[str], targets: Collection[str]) -> list[str]:
    """The linear layers that `targets` stand for, among those of these tensors."""
    layers = (name.removesuffix(".weight") for name in names if name.endswith(".weight"))
    return [
        layer
        for layer in layers
        if _TARGET_NAMES[layer.split(".")[0]].get(layer.split(".")[-1]) in targets
    ]


def add_adapters(model: Model, layers: LoraLayers, dropout: float) -> None:
    for name, update in layers.items():
        base = model.get_submodule(name)
        assert isinstance(base, nn.Linear)
        model.set_submodule(name, LoraLinear(base, update, dropout))
