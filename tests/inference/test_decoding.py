from unittest.mock import patch

import torch
import torch.nn.functional as F

from tests.support.comparing import our_samples as prompts_of
from tests.support.local_model import load_model
from tests.support.oracle import our_samples
from tests.support.runs import write_dataset
from tiletune.inference.decoding import DecodeBatch, Sampling, generate
from tiletune.inference.engine import Engine, Request
from tiletune.models.common.block import Attention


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
    with patch("tiletune.models.common.kv_cache._SPARE_TOKENS", 2):
        assert replies(prompts, stops) == alone


def test_a_slot_is_filled_again_while_other_replies_go_on(tiny, tmp_path):
    model, (processor, prompts) = (
        load_model(tiny()),
        prompts_of(tiny(), write_dataset(tmp_path), True),
    )

    def alone(prompt, stops):
        steps = generate(model, [prompt], processor.normalization, stops, Sampling(8))
        return [step[0] for step in steps]

    processor.stop_tokens = {alone(prompts[0], ())[1], alone(prompts[3], ())[3]}
    expected = [alone(prompt, processor.stop_tokens) for prompt in prompts]
    with patch.object(
        DecodeBatch, "decode_step", autospec=True, side_effect=DecodeBatch.decode_step
    ) as advance:
        requests = (Request(index, prompt, 8) for index, prompt in enumerate(prompts))
        replies = dict(Engine(model, processor, 2).replies(requests))
    assert [replies[i].text for i in range(len(prompts))] == list(map(processor.decode, expected))
    running = [len(call.args[1]) for call in advance.call_args_list]
    assert running == sorted(running, reverse=True)  # both slots work until no prompt is left
    assert sum(running) == sum(len(tokens) - 1 for tokens in expected) < 7 * len(prompts)
