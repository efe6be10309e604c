"""In bf16, we are about as far from transformers' fp32 as transformers' own bf16 is.

On a GPU if there is one.
"""

import pytest
import torch

from tests.support.comparing import answer_positions, their_inputs
from tests.support.local_model import load_model
from tests.support.oracle import (
    assistant_positions,
    encode,
    load_transformers,
    our_samples,
    read_rows,
)
from tests.support.runs import DEVICE, write_dataset
from tiletune.models.registry import family_of


def transformers_results(checkpoint, data, dtype):
    model, processor = load_transformers(checkpoint)
    model.to(DEVICE)
    for weight in model.parameters():  # not the rotary buffers, which stay fp32 in real use
        weight.data = weight.data.to(dtype)
    logits = []
    for messages, images in read_rows(data):
        rows = torch.tensor(assistant_positions(processor, messages), device=DEVICE) - 1
        logits.append(model(**encode(processor, messages, images).to(DEVICE)).logits[0, rows])
    return with_gradient(torch.cat(logits), model.model.vision_model.patch_embedding.weight)


def with_gradient(logits, first_weight):
    [gradient] = torch.autograd.grad(logits.float().logsumexp(dim=1).sum(), first_weight)
    return logits.detach().float(), gradient.float()


def error_ratios(checkpoint, data):
    """Our error over transformers', for the logits and for the first layer's gradient."""
    model = load_model(checkpoint).to(DEVICE, torch.bfloat16)
    samples, normalization = our_samples(checkpoint, data)
    inputs = family_of(model.spec).pack(samples, normalization)
    ours = with_gradient(model(inputs.to(DEVICE)), model.encoder.conv.weight)
    exact = transformers_results(checkpoint, data, torch.float32)
    theirs = transformers_results(checkpoint, data, torch.bfloat16)
    triples = zip(ours, theirs, exact, strict=True)
    return [float((our - truth).norm() / (their - truth).norm()) for our, their, truth in triples]


def test_logits_and_gradients_are_as_close_as_bf16_allows(tiny, tmp_path):
    data = write_dataset(tmp_path, tile_size=56)
    sizes = {"dtype": torch.bfloat16, "tile_size": 56, "vision": {"attention_heads": 2}}
    # For one tiny model the gradient's ratio falls anywhere from 0.7 to 2.5, hence the median.
    # test_attention_kernels.py checks the kernel precisely.
    ratios = [error_ratios(tiny(seed=seed, grid=seed % 4 > 0, **sizes), data) for seed in range(8)]
    typical = torch.tensor(ratios).quantile(0.5, dim=0)
    assert typical.min() > 0 and typical.max() <= 1.5, ratios


@pytest.mark.parametrize("family", ["gemma3", "qwen3_vl"])
def test_so_are_the_logits_of_families_with_other_norms_and_ropes(model_of, tmp_path, family):
    folder, data = model_of(family, dtype=torch.bfloat16), write_dataset(tmp_path)
    model = load_model(folder).to(DEVICE, torch.bfloat16)
    samples, normalization = our_samples(folder, data)
    ours = model(family_of(model.spec).pack(samples, normalization).to(DEVICE))

    def their_logits(dtype):
        theirs, processor = load_transformers(folder)
        for weight in theirs.parameters():
            weight.data = weight.data.to(dtype)
        for row in read_rows(data):
            logits = theirs.to(DEVICE)(
                **their_inputs(processor, *row).to(DEVICE, dtype=dtype)
            ).logits
            yield logits[0, torch.tensor(answer_positions(processor, *row)) - 1].float()

    exact, rounded = (torch.cat([*their_logits(d)]) for d in (torch.float32, torch.bfloat16))
    assert 0 < (ours - exact).norm() <= 1.5 * (rounded - exact).norm()
