"""In bf16, we are no further from transformers' fp32 than transformers' own bf16 is.

On a GPU if there is one.
"""

import pytest
import torch

from tests.support.local_model import load_model
from tests.support.oracle import (
    assistant_positions,
    encode,
    load_transformers,
    our_samples,
    read_rows,
)
from tests.support.runs import write_dataset
from tiletune.model.inputs import pack_samples

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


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
    return logits.float(), gradient.float()


@pytest.mark.parametrize("grid", [True, False])
def test_logits_and_gradients_are_as_close_as_bf16_allows(tiny, tmp_path, grid):
    checkpoint = tiny(grid=grid, dtype=torch.bfloat16, tile_size=56, vision={"attention_heads": 2})
    data = write_dataset(tmp_path, tile_size=56)
    model = load_model(checkpoint).to(DEVICE, torch.bfloat16)
    samples, normalization = our_samples(checkpoint, data)
    inputs, _ = pack_samples(samples, model.spec, normalization)
    ours = with_gradient(model(inputs.to(DEVICE)), model.encoder.conv.weight)
    exact, theirs = (
        transformers_results(checkpoint, data, d) for d in (torch.float32, torch.bfloat16)
    )
    for our_value, their_value, truth in zip(ours, theirs, exact, strict=True):
        # Two roundings of one computation differ by chance, so allow half as much again.
        assert 0 < (our_value - truth).norm() <= 1.5 * (their_value - truth).norm()
