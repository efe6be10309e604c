"""Attention's values and gradients, from the GPU's kernels if there is one."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.support.local_model import load_model
from tests.support.oracle import our_samples
from tests.support.runs import DEVICE, write_dataset
from tiletune.families.mllama.packing import pack_samples
from tiletune.model.attention import attend
from tiletune.model.attention_plan import Problem, plan_attention
from tiletune.model.inputs import map_tensors

needs_flash = pytest.mark.skipif(
    DEVICE.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False),
    reason="before Ampere, no fused kernel takes bf16",
)
# The only fused kernel of a T4. Later cards have it too.
FP16_KERNEL = (
    SDPBackend.EFFICIENT_ATTENTION if DEVICE.type == "cuda" else SDPBackend.FLASH_ATTENTION
)


def on_device(plan):
    return map_tensors(plan, lambda tensor: tensor.to(DEVICE))


@pytest.mark.parametrize("copies", [[1] * 20 + [2], [1, 3, 21] * 7], ids=["repeated", "weighted"])
def test_counted_keys_equal_repeated_keys_in_plain_attention(copies):
    torch.manual_seed(0)
    copies, rows = torch.tensor(copies), torch.arange(21)
    q, k, v = (torch.randn(21, heads, 16).to(DEVICE).requires_grad_() for heads in (4, 2, 2))
    plan = on_device(plan_attention([Problem(rows, ((rows, 21),), copies)], 21, 21))
    assert (plan.calls[0].log_copies is None) == (copies.sum() == 22)
    ours = attend(q, k, v, plan)
    repeated = (x.repeat_interleave(copies.to(DEVICE), dim=0).transpose(0, 1) for x in (k, v))
    plain = F.scaled_dot_product_attention(q.transpose(0, 1), *repeated, enable_gqa=True)
    torch.testing.assert_close(ours, plain.transpose(0, 1))
    gradients = (torch.autograd.grad(out.square().sum(), (q, k, v)) for out in (ours, plain))
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-5)


@needs_flash
def test_in_bf16_weighted_keys_are_no_less_accurate_than_repeated_ones():
    torch.manual_seed(0)
    copies, rows = torch.tensor([1] * 17 + [3] * 17 + [7, 21]), torch.arange(36)
    weighted = Problem(rows, ((rows, 36),), copies)
    repeated = Problem(rows.repeat_interleave(copies), ((rows, int(copies.sum())),))
    *inputs, upstream = torch.randn(4, 36, 256, 8).to(DEVICE, torch.bfloat16)

    def results(problem, dtype):
        leaves = [x.to(dtype).requires_grad_() for x in inputs]
        output = attend(*leaves, on_device(plan_attention([problem], 36, 36)))
        return torch.stack([output, *torch.autograd.grad(output, leaves, upstream.to(dtype))])

    exact = results(repeated, torch.float32)
    ours, plain = ((results(p, torch.bfloat16) - exact).flatten(1) for p in (weighted, repeated))
    assert (ours.norm(dim=1) <= plain.norm(dim=1)).all()


@needs_flash
def test_every_attention_call_suits_a_flash_kernel(tiny, tmp_path, monkeypatch):
    checkpoint = tiny(vision={"attention_heads": 2})
    model, stock, calls = load_model(checkpoint), F.scaled_dot_product_attention, []

    def checked(q, k, v, **options):
        calls.append(q.shape)
        assert "attn_mask" not in options
        assert q.shape[-1] == k.shape[-1] == v.shape[-1] and q.shape[-1] % 8 == 0
        assert all(x.ndim == 4 and x.stride(-1) == 1 for x in (q, k, v))
        assert not options["is_causal"] or q.shape[2] == k.shape[2]
        return stock(q, k, v, **options)

    monkeypatch.setattr(F, "scaled_dot_product_attention", checked)
    samples, normalization = our_samples(checkpoint, write_dataset(tmp_path))
    inputs, _ = pack_samples(samples, model.spec, normalization)
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        model.to(DEVICE, torch.bfloat16)(inputs.to(DEVICE)).sum().backward()
    assert len(calls) > len(model.blocks())


@pytest.mark.parametrize(
    ("heads", "kv_heads", "width"), [(2, 2, 80), (4, 1, 128)], ids=["encoder", "decoder"]
)
@pytest.mark.parametrize(
    ("dtype", "kernel"),
    [
        pytest.param(torch.bfloat16, SDPBackend.FLASH_ATTENTION, marks=needs_flash, id="bf16"),
        pytest.param(torch.float16, FP16_KERNEL, id="fp16"),
    ],
)
def test_a_fused_kernel_at_the_released_head_widths_is_within_rounding_of_float64(
    heads, kv_heads, width, dtype, kernel
):
    torch.manual_seed(0)
    copies, rows = torch.tensor([1] * 301 + [3] * 301 + [7, 21]), torch.arange(604)
    plan = on_device(plan_attention([Problem(rows, ((rows, 604),), copies)], 604, 604))
    *inputs, upstream = (
        torch.randn(604, count, width).to(dtype) for count in (heads, kv_heads, kv_heads, heads)
    )
    q, k, v = (x.double().requires_grad_() for x in inputs)
    keys, values = (
        x.repeat_interleave(copies, dim=0).repeat_interleave(heads // kv_heads, dim=1)
        for x in (k, v)
    )
    weights = (torch.einsum("qhc,khc->hqk", q, keys) / width**0.5).softmax(dim=-1)
    output = torch.einsum("hqk,khc->qhc", weights, values)
    exact = output, *torch.autograd.grad(output, (q, k, v), upstream.double())

    leaves = [x.to(DEVICE).requires_grad_() for x in inputs]
    with sdpa_kernel(kernel):
        output = attend(*leaves, plan)
    ours = output, *torch.autograd.grad(output, leaves, upstream.to(DEVICE))
    errors = [(a.cpu() - b).norm() / b.norm() for a, b in zip(ours, exact, strict=True)]
    assert max(errors) < torch.finfo(dtype).eps, errors
