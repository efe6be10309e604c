import bitsandbytes.functional as bnb
import pytest
import torch
import torch.nn.functional as F

from checkpoint.quantization.nf4 import NF4, quantize
from tiletune.models.common.frozen_linear import Operands, frozen_linear


@pytest.mark.parametrize("ranks", [(), (2, 5, 3)], ids=["alone", "adapters"])
@pytest.mark.parametrize("at_once", [None, 2**20, 3 * 128], ids=["dense", "nf4", "nf4 in chunks"])
@pytest.mark.parametrize("input_trains", [True, False])
def test_values_and_gradients_are_autograds_on_bitsandbytes_weights(
    monkeypatch, ranks, at_once, input_trains
):
    monkeypatch.setattr("tiletune.models.common.frozen_linear.CPU_VALUES_AT_ONCE", at_once)
    torch.manual_seed(0)
    x = torch.randn(5, 128, requires_grad=input_trains or not ranks)
    layers, plain, leaves = [], [], [x] * x.requires_grad
    for index, (rows, has_bias) in enumerate([(10, True), (4, False), (7, True)]):
        weight, bias = torch.randn(rows, 128) / 10, torch.randn(rows) if has_bias else None
        layer = Operands(weight, None, bias)
        if at_once:
            codes, scales = (part.view(rows, -1).view(torch.uint8) for part in quantize(weight))
            layer = Operands(codes, scales, bias, quant=NF4)
            weight = bnb.dequantize_nf4(*bnb.quantize_nf4(weight, blocksize=64))
        plain.append(F.linear(x, weight, bias))
        if ranks:
            shapes, scale = ((ranks[index], 128), (rows, ranks[index])), 0.5 + index
            a, b = (torch.randn(shape).div(10).requires_grad_() for shape in shapes)
            layer = layer._replace(lora_a=a, lora_b=b, lora_scale=scale)
            plain[-1] = plain[-1] + scale * F.linear(F.linear(x, a), b)
            leaves += a, b
        layers.append(layer)
    results = [
        (*outputs, *torch.autograd.grad(torch.cat(outputs, dim=1).tanh().sum(), leaves))
        for outputs in (frozen_linear(x, layers), plain)
    ]
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-5)
