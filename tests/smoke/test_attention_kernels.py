"""Attention's values and gradients, from the GPU's kernels if there is one."""

from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.support.fake_cuda import Kernels
from tests.support.graphs_on_cpu import varlen_on_cpu
from tests.support.local_model import load_model
from tests.support.oracle import our_samples
from tests.support.runs import DEVICE, write_dataset
from tiletune.models.common import attention
from tiletune.models.common.attention import DenseMetadata, SequenceGroup, attend, varlen_metadata
from tiletune.models.common.sample_packing import TokenIndex, to_device, with_bidirectional
from tiletune.models.registry import family_of

needs_flash = pytest.mark.skipif(
    DEVICE.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False),
    reason="before Ampere, no fused kernel takes bf16",
)
IS_HOPPER = DEVICE.type == "cuda" and torch.cuda.get_device_capability()[0] == 9


def weighted(copies, real=None, sequences=1):
    group = SequenceGroup(sequences, len(copies), real or len(copies), copies.float().log())
    return to_device(DenseMetadata((group,)), DEVICE)


def relative_errors(metadata, shapes, dtype, bias):
    """Of the output and each gradient, against a masked softmax in float64. Also its ops."""
    torch.manual_seed(0)
    (queries, heads), (keys, kv_heads), head_dim = shapes
    sizes = [(queries, heads), (keys, kv_heads), (keys, kv_heads), (queries, heads)]
    *inputs, upstream = (torch.randn(*size, head_dim).to(dtype) for size in sizes)
    q, k, v = (x.double().requires_grad_() for x in inputs)
    by_head = [x.repeat_interleave(heads // kv_heads, dim=1) for x in (k, v)]
    weights = (torch.einsum("qhc,khc->hqk", q, by_head[0]) / head_dim**0.5 + bias).softmax(dim=-1)
    output = torch.einsum("hqk,khc->qhc", weights, by_head[1])
    exact = output, *torch.autograd.grad(output, (q, k, v), upstream.double())

    leaves = [x.to(DEVICE).requires_grad_() for x in inputs]
    with Kernels() as kernels:
        output = attend(*leaves, to_device(metadata, DEVICE))
    ours = output, *torch.autograd.grad(output, leaves, upstream.to(DEVICE))
    return [(a.cpu() - b).norm() / b.norm() for a, b in zip(ours, exact, strict=True)], kernels.ops


DTYPES = [
    pytest.param(torch.bfloat16, marks=needs_flash, id="bf16"),
    pytest.param(torch.float16, id="fp16"),
]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("is_fused", [True, False], ids=["varlen", "plain"])
@pytest.mark.parametrize(
    ("seqlens", "causal"),
    [
        ([(300, 300), (17, 17), (17, 17), (1, 1), (177, 177)], True),
        ([(5, 1204), (140, 301), (3, 1), (44, 30)], False),
    ],
    ids=["self", "cross"],
)
def test_text_attention_is_within_rounding_of_float64(
    monkeypatch, seqlens, causal, is_fused, dtype
):
    if is_fused and DEVICE.type == "cuda" and not attention.has_flash_attention(DEVICE):
        pytest.skip("this card has no flash kernel")
    if not is_fused:
        monkeypatch.setattr(attention, "has_flash_attention", lambda _: False)
    seen = torch.block_diag(*(torch.ones(*lengths) for lengths in seqlens))
    bias = (seen.tril() if causal else seen).log()
    shapes = (len(seen), 4), (seen.shape[1], 1), 128
    # As in a job, cuDNN is off for text.
    backends = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
    stand_in = varlen_on_cpu() if is_fused and DEVICE.type == "cpu" else nullcontext()
    with sdpa_kernel(backends), stand_in:
        errors, ops = relative_errors(varlen_metadata(seqlens, causal=causal), shapes, dtype, bias)
    assert ops["_varlen_attn"] == is_fused
    assert max(errors) < torch.finfo(dtype).eps, errors


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("is_fused", [True, False], ids=["varlen", "plain"])
@pytest.mark.parametrize("window", [None, 100])
def test_images_that_attend_both_ways_within_a_window_are_too(monkeypatch, window, is_fused, dtype):
    if is_fused and DEVICE.type == "cuda" and not attention.has_flash_attention(DEVICE):
        pytest.skip("this card has no flash kernel")
    if not is_fused:
        monkeypatch.setattr(attention, "has_flash_attention", lambda _: False)
    lengths, images = [500, 20, 80], [(0, slice(5, 261)), (0, slice(300, 364)), (2, slice(3, 67))]
    samples = [TokenIndex(own, 0) for own in torch.arange(600).split(lengths)]
    causal = varlen_metadata([(length, length) for length in lengths], causal=True)
    metadata = with_bidirectional(causal, [(samples[n], span) for n, span in images], None)
    blocks = [torch.ones(length, length).tril() for length in lengths]
    for sample, span in images:
        blocks[sample][span, span] = 1
    seen = torch.block_diag(*blocks)
    if window:
        metadata, seen = metadata.within(window), seen.triu(1 - window)
    stand_in = varlen_on_cpu() if is_fused and DEVICE.type == "cpu" else nullcontext()
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]), stand_in:
        errors, ops = relative_errors(metadata, ((600, 2), (600, 1), 256), dtype, seen.log())
    assert ops["_varlen_attn"] == 2 * is_fused
    assert max(errors) < torch.finfo(dtype).eps, errors


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("folds", [True, False], ids=["weighted keys", "plain keys"])
def test_encoder_attention_is_within_rounding_of_float64_and_takes_cudnn(folds, dtype):
    copies = torch.tensor([1] * 301 + [3] * 301 + [7, 21]) if folds else torch.ones(604)
    metadata = weighted(copies, real=301, sequences=2)
    if not folds:
        metadata = DenseMetadata((replace(metadata.groups[0], log_copies=None),))
    seen = copies.double().repeat(604, 1)
    seen[301:, 301:] = 0
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        bias = torch.block_diag(seen, seen).log()
        errors, ops = relative_errors(metadata, ((1208, 2), (1208, 2), 80), dtype, bias)
        assert not torch.backends.cuda.cudnn_sdp_enabled()
    assert sum(count for op, count in ops.items() if "_scaled_dot_product" in op) == 2
    assert not IS_HOPPER or ops["_scaled_dot_product_cudnn_attention"] == 2
    assert max(errors) < torch.finfo(dtype).eps, errors


def test_counted_keys_equal_repeated_keys_in_plain_attention():
    torch.manual_seed(0)
    copies = torch.tensor([1, 3, 21] * 7)
    q, k, v = (torch.randn(21, 4, 16).to(DEVICE).requires_grad_() for _ in range(3))
    ours = attend(q, k, v, weighted(copies))
    repeated = (x.repeat_interleave(copies.to(DEVICE), dim=0).transpose(0, 1) for x in (k, v))
    plain = F.scaled_dot_product_attention(q.transpose(0, 1), *repeated)
    torch.testing.assert_close(ours, plain.transpose(0, 1))
    gradients = (torch.autograd.grad(out.square().sum(), (q, k, v)) for out in (ours, plain))
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-5)


@needs_flash
def test_in_bf16_weighted_keys_are_no_less_accurate_than_repeated_ones():
    torch.manual_seed(0)
    copies = torch.tensor([1] * 17 + [3] * 17 + [7, 21])
    index = torch.arange(36).repeat_interleave(copies)
    repeated = to_device(varlen_metadata([(36, len(index))], causal=False, key_index=index), DEVICE)
    *inputs, upstream = torch.randn(4, 36, 256, 8).to(DEVICE, torch.bfloat16)

    def results(metadata, dtype):
        leaves = [x.to(dtype).requires_grad_() for x in inputs]
        output = attend(*leaves, metadata)
        return torch.stack([output, *torch.autograd.grad(output, leaves, upstream.to(dtype))])

    exact = results(repeated, torch.float32)
    ours, plain = (
        (results(m, torch.bfloat16) - exact).flatten(1) for m in (weighted(copies), repeated)
    )
    assert (ours.norm(dim=1) <= plain.norm(dim=1)).all()


@needs_flash
def test_every_attention_call_suits_a_flash_kernel(tiny, tmp_path, monkeypatch):
    checkpoint = tiny(vision={"attention_heads": 2})
    model, stock, calls = load_model(checkpoint), F.scaled_dot_product_attention, []

    def checked(q, k, v, mask, **options):
        calls.append(q.shape)
        assert mask is None
        assert q.shape[-1] == k.shape[-1] == v.shape[-1] and q.shape[-1] % 8 == 0
        assert all(x.ndim == 4 and x.stride(-1) == 1 for x in (q, k, v))
        assert not options["is_causal"] or q.shape[2] == k.shape[2]
        return stock(q, k, v, **options)

    monkeypatch.setattr(F, "scaled_dot_product_attention", checked)
    samples, normalization = our_samples(checkpoint, write_dataset(tmp_path))
    batch = family_of(model.spec).pack(samples, normalization)
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        model.to(DEVICE, torch.bfloat16)(batch.to(DEVICE)).sum().backward()
    assert len(calls) > len(model.blocks())
