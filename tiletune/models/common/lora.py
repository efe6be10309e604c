"""Low-rank adapters on linear layers."""

from collections.abc import Collection, Iterable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from checkpoint.adapter.lora import LoraLayers, LowRank
from tiletune.models.common.frozen_linear import FourBitLinear, Operands, frozen_linear

_QKV = {name: name for name in ("q_proj", "k_proj", "v_proj")}
_ATTENTION = {**_QKV, "qkv": "qkv", "output_proj": "o_proj"}
# From the last part of a layer's name to its name in lora.targets.
_TARGET_NAMES = {
    "encoder": {**_ATTENTION, "w1": "fc1", "w2": "fc2"},
    "decoder": {**_ATTENTION, "w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"},
    "projector": dict.fromkeys(("projector", "w1", "w2"), "multi_modal_projector"),
}


class LoraLinear(nn.Module):
    """Three linear layers that TP shards like any other, which torchtune's LoRALinear is not."""

    def __init__(self, base: nn.Linear, update: LowRank, dropout: float) -> None:
        super().__init__()
        self.base: nn.Linear | FourBitLinear = base
        self.scale, self.dropout = update.scale, dropout
        self.lora_a = nn.Linear(base.in_features, update.rank, bias=False)
        self.lora_b = nn.Linear(update.rank, base.out_features, bias=False)

    @property
    def is_fused(self) -> bool:
        """False with dropout, which each adapter draws separately, and under torch.compile."""
        return not (self.training and self.dropout > 0) and not torch.compiler.is_compiling()

    def forward(self, x: Tensor) -> Tensor:
        if self.is_fused:
            return frozen_linear(x, [self.operands()])[0]
        hidden = self.lora_a(F.dropout(x, self.dropout, self.training))
        # Inductor gets a wrong result from add's `alpha` here.
        output: Tensor = self.base(x) + self.lora_b(self.scale * hidden)
        return output

    def operands(self) -> Operands:
        base, factors = self.base, (self.lora_a.weight, self.lora_b.weight)
        if isinstance(base, FourBitLinear):
            return Operands(base.weight, base.scales, base.bias, *factors, base.quant, self.scale)
        return Operands(base.weight, None, base.bias, *factors, None, self.scale)


def project(x: Tensor, *layers: nn.Module) -> list[Tensor]:
    """Each layer's output for x. The LoRA layers among them run as one fused call."""
    fused = [layer for layer in layers if isinstance(layer, LoraLinear) and layer.is_fused]
    outputs = list(frozen_linear(x, [layer.operands() for layer in fused])) if fused else []
    return [outputs.pop(0) if layer in fused else layer(x) for layer in layers]


def choose_layers(names: Iterable[str], targets: Collection[str]) -> list[str]:
    """The linear layers that `targets` select, given the model's tensor names.

    Any of q_proj, k_proj and v_proj selects a layer that fuses the three.
    """
    layers = (name.removesuffix(".weight") for name in names if name.endswith(".weight"))
    wanted = {*targets, *(["qkv"] if _QKV.keys() & targets else [])}
    return [
        layer
        for layer in layers
        if _TARGET_NAMES[layer.split(".")[0]].get(layer.split(".")[-1]) in wanted
    ]


def add_adapters(model: nn.Module, layers: LoraLayers, dropout: float) -> None:
    for name, update in layers.items():
        base = model.get_submodule(name)
        assert isinstance(base, nn.Linear)
        model.set_submodule(name, LoraLinear(base, update, dropout))
