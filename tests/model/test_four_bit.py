import bitsandbytes.functional as bnb
import pytest
import torch
import torch.nn.functional as F

from checkpoint.four_bit.packing import NF4, quantize
from tiletune.model.four_bit import four_bit_linear


@pytest.mark.parametrize("at_once", [2**20, 3 * 128])
def test_whole_or_in_pieces_it_is_the_product_with_bitsandbytes_weights(monkeypatch, at_once):
    monkeypatch.setattr("tiletune.model.four_bit.CPU_VALUES_AT_ONCE", at_once)
    weight, bias, x = torch.randn(10, 128), torch.randn(10), torch.randn(5, 128).requires_grad_()
    codes, scales = (part.view(10, -1).view(torch.uint8) for part in quantize(weight))
    rounded = bnb.dequantize_nf4(*bnb.quantize_nf4(weight, blocksize=64))
    results = [
        (output, *torch.autograd.grad(output.tanh().sum(), x))
        for output in (four_bit_linear(x, codes, scales, bias, NF4), F.linear(x, rounded, bias))
    ]
    torch.testing.assert_close(*results, atol=1e-4, rtol=0)
