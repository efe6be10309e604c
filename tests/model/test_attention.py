import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers.models.mllama.processing_mllama import (
    convert_sparse_cross_attention_mask_to_dense,
    get_cross_attention_token_mask,
)

from checkpoint.reading import describe
from tests.support.local_model import load_model
from tests.support.oracle import our_samples
from tests.support.runs import write_dataset
from tiletune.data.sample import Sample, TiledImage
from tiletune.model.attention import attend
from tiletune.model.attention_plan import Problem, plan_attention
from tiletune.model.inputs import pack_samples

PLAIN = ((1, 1, 1), (0, 0, 0))
# A sample is BOS, then text tokens (None) and images (rows, columns).
SAMPLE = st.lists(st.none() | st.sampled_from([(1, 1), (1, 2), (3, 1), (2, 2)]), max_size=8)


def build_sample(parts, spec):
    side = spec.vision.tile_size
    images = [
        TiledImage(torch.zeros(part[0] * part[1], 3, side, side, dtype=torch.uint8), *part)
        for part in parts
        if part
    ]
    tokens = [0, *(spec.image_token_id if part else 1 for part in parts)]
    return Sample(tokens, [True] * len(tokens), images)


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(batch=st.lists(SAMPLE, min_size=1, max_size=3))
def test_text_sees_the_tiles_that_the_transformers_processor_unmasks(tiny, batch):
    spec = describe(str(tiny())).spec
    samples = [build_sample(parts, spec) for parts in batch]
    inputs, located = pack_samples(samples, spec, PLAIN, force_encoder=True)
    tokens = spec.vision.tokens_per_tile
    tiles = inputs.images.visible_rows // tokens
    # With equal scores and one-hot values, a row's output is non-zero at the tiles it sees.
    values = torch.eye(tiles).repeat_interleave(tokens, dim=0).unsqueeze(1)
    cross, zeros = inputs.cross, torch.zeros(len(inputs.tokens), tiles)
    queries = cross.attending.take(zeros).unsqueeze(1)
    attended = attend(queries, torch.zeros_like(values), values, cross.attention)[:, 0]
    weights = cross.seeing_image.take(cross.attending.add(zeros, attended))
    by_sample = (cross.seeing_image.add(zeros, weights) > 0).split([len(s.tokens) for s in samples])

    for sample, images, ours in zip(samples, located, by_sample, strict=True):
        expected = torch.zeros_like(ours)
        if images:
            spans = get_cross_attention_token_mask(sample.tokens, spec.image_token_id)
            counts = [len(image.pixels) for image in sample.images]
            mask = convert_sparse_cross_attention_mask_to_dense([spans], [counts], 4, len(ours))[0]
            assert not any(mask[:, i, count:].any() for i, count in enumerate(counts))
            for index, (rows, count) in enumerate(zip(images, counts, strict=True)):
                expected[:, rows.real[::tokens] // tokens] = (
                    torch.tensor(mask[:, index, :count]) > 0
                )
        assert torch.equal(ours, expected)


@settings(derandomize=True, deadline=None, max_examples=30, database=None)
@given(parts=SAMPLE, grid=st.booleans())
def test_encoder_attention_needs_no_gather(tiny, parts, grid):
    spec = describe(str(tiny() if grid else tiny(grid=False))).spec
    inputs, _ = pack_samples([build_sample(parts, spec)], spec, PLAIN, force_encoder=True)
    plan = inputs.images.attention
    assert (plan.query_rows, plan.key_rows, plan.result_rows) == (None, None, None)


@pytest.mark.parametrize("copies", [[1] * 20 + [2], [1, 3, 21] * 7], ids=["repeated", "weighted"])
def test_counted_keys_equal_repeated_keys_in_plain_attention(copies):
    torch.manual_seed(0)
    copies, rows = torch.tensor(copies), torch.arange(21)
    q, k, v = (torch.randn(21, heads, 16, requires_grad=True) for heads in (4, 2, 2))
    plan = plan_attention([Problem(rows, ((rows, 21),), copies)], 21, 21)
    assert (plan.calls[0].log_copies is None) == (copies.sum() == 22)
    ours = attend(q, k, v, plan)
    repeated = (x.repeat_interleave(copies, dim=0).transpose(0, 1) for x in (k, v))
    plain = F.scaled_dot_product_attention(q.transpose(0, 1), *repeated, enable_gqa=True)
    torch.testing.assert_close(ours, plain.transpose(0, 1))
    gradients = (torch.autograd.grad(out.square().sum(), (q, k, v)) for out in (ours, plain))
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-5)


def test_in_bf16_weighted_keys_are_no_less_accurate_than_repeated_ones():
    torch.manual_seed(0)
    copies, rows = torch.tensor([1] * 17 + [3] * 17 + [7, 21]), torch.arange(36)
    weighted = Problem(rows, ((rows, 36),), copies)
    repeated = Problem(rows.repeat_interleave(copies), ((rows, int(copies.sum())),))
    *inputs, upstream = torch.randn(4, 36, 256, 8).bfloat16()

    def results(problem, dtype):
        leaves = [x.to(dtype).requires_grad_() for x in inputs]
        output = attend(*leaves, plan_attention([problem], 36, 36))
        return torch.stack([output, *torch.autograd.grad(output, leaves, upstream.to(dtype))])

    exact = results(repeated, torch.float32)
    ours, plain = ((results(p, torch.bfloat16) - exact).flatten(1) for p in (weighted, repeated))
    assert (ours.norm(dim=1) <= plain.norm(dim=1)).all()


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
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        model.to(device, torch.bfloat16)(inputs.to(device)).sum().backward()
    assert len(calls) > len(model.blocks())
