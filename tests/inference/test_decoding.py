from unittest.mock import patch

import torch
import torch.nn.functional as F

from tests.support.local_model import load_model
from tests.support.oracle import our_samples
from tests.support.runs import write_dataset
from tiletune.inference.generation import Sampling, generate
from tiletune.model.attention import Attention


def test_a_token_takes_one_call_per_layer_and_no_copy_of_the_cache(tiny, tmp_path):
    model, (prompts, normalization) = (
        load_model(tiny()),
        our_samples(tiny(), write_dataset(tmp_path)),
    )
    layers = [module for module in model.decoder.modules() if isinstance(module, Attention)]
    steps = generate(model, prompts, normalization, (), Sampling(9))
    next(steps), next(steps)
    places = [layer.cache.held[0].data_ptr() for layer in layers]
    attention = F.scaled_dot_product_attention
    with patch.object(F, "scaled_dot_product_attention", wraps=attention) as calls:
        next(steps), next(steps)
    assert calls.call_count == 2 * len(layers)
    assert [layer.cache.held[0].data_ptr() for layer in layers] == places


@torch.no_grad()
def test_a_reply_does_not_depend_on_its_batch_or_on_the_caches_growth(tiny, tmp_path):
    model, (prompts, normalization) = (
        load_model(tiny()),
        our_samples(tiny(), write_dataset(tmp_path)),
    )

    def replies(batch, stops):
        steps = list(generate(model, batch, normalization, stops, Sampling(8)))
        return [[step[i] for step in steps if i in step] for i in range(len(batch))]

    stops = {replies(prompts[:1], ())[0][2]}
    alone = [replies([prompt], stops)[0] for prompt in prompts]
    assert len(set(map(len, alone))) > 1
    with patch("tiletune.model.decoding._SPARE_TOKENS", 2):
        assert replies(prompts, stops) == alone
