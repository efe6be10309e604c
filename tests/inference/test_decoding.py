import copy
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F

from tests.support.comparing import our_samples
from tests.support.decoding import generations
from tests.support.local_model import load_model
from tests.support.runs import write_dataset
from tiletune.data.sample import Sample, TiledImage
from tiletune.inference.decoding import DecodeBatch
from tiletune.inference.engine import Engine, Generation
from tiletune.inference.request import Request
from tiletune.inference.sampling import Sampling
from tiletune.inference.scheduler import Limits, prefill_batches
from tiletune.models.common.block import Attention
from tiletune.models.registry import family_of


@pytest.fixture(scope="module")
def loaded(tiny, tmp_path_factory):
    """The model, its processor and prompts. Replies end at different lengths."""
    data = write_dataset(tmp_path_factory.mktemp("data"))
    model, (processor, prompts) = load_model(tiny()), our_samples(tiny(), data, True)
    first, _, _, fourth, *_ = generations(model, processor, prompts, 8)
    processor = copy.copy(processor)
    processor.stop_tokens = {first.tokens[1], fourth.tokens[3]}
    return model, processor, prompts


def spying(name):
    return patch.object(DecodeBatch, name, autospec=True, side_effect=getattr(DecodeBatch, name))


def test_a_token_takes_one_call_per_layer_and_no_copy_of_the_cache(loaded):
    model, processor, prompts = loaded
    processor = copy.copy(processor)
    processor.stop_tokens = set()
    layers = [module for module in model.decoder.modules() if isinstance(module, Attention)]
    engine = Engine(model, processor, Limits(99, 99), torch.device("cpu"), print)
    steps = engine.generate(Request(i, prompt, 9) for i, prompt in enumerate(prompts[:2]))
    next(steps)
    caches = [(x.data_ptr(), x.shape) for layer in layers for x in layer.cache.tensors]
    attention = F.scaled_dot_product_attention
    with patch.object(F, "scaled_dot_product_attention", wraps=attention) as calls:
        next(steps), next(steps)
    assert calls.call_count == 2 * len(layers)
    assert [(x.data_ptr(), x.shape) for layer in layers for x in layer.cache.tensors] == caches
    engine.close()


@pytest.mark.parametrize("sampling", [Sampling(), Sampling(temperature=1.0, top_p=0.9, seed=3)])
@pytest.mark.parametrize(
    "limits",
    [
        Limits(8, 8),
        Limits(2, 1),
        Limits(3, 2, steps_per_sync=3),
        Limits(8, 8, prefill_tokens=1),
        Limits(8, 8, most_cached_keys=1500),
    ],
)
def test_a_reply_does_not_depend_on_its_batch(loaded, limits, sampling):
    alone, together = (generations(*loaded, 8, own, sampling) for own in (Limits(), limits))
    assert sampling.temperature or len({len(one.tokens) for one in alone}) > 1
    assert [one.tokens for one in together] == [one.tokens for one in alone]
    expected = pytest.approx([one.log_prob for one in alone], abs=1e-4)
    assert [one.log_prob for one in together] == expected


def test_a_slot_is_filled_again_while_other_replies_go_on(loaded):
    model, processor, prompts = loaded
    prompts = sorted(prompts, key=lambda prompt: (-len(prompt.images), -len(prompt.tokens)))
    with spying("decode") as decode:
        replies = generations(model, processor, prompts, 8, Limits(2, 1))
    running = [len(call.args[1]) for call in decode.call_args_list]
    assert running.count(2) > running.count(1)
    assert sum(running) == sum(len(one.tokens) - 1 for one in replies) < 7 * len(prompts)


def test_one_long_row_costs_slots_only_for_a_while(loaded):
    model, processor, _ = loaded
    short, long = (Sample([5] * n, [False] * n, []) for n in (4, 400))
    limits = Limits(
        8, 1, most_cached_keys=500 * (model.spec.text.layers - len(model.spec.text.cross_layers))
    )
    with spying("__init__") as caches:
        generations(model, processor, [short, long, *[short] * 40], 2, limits)
    assert [call.args[2].slots for call in caches.call_args_list] == [8, 1, 8]


def test_a_reply_ends_with_the_models_context(loaded):
    model, processor, prompts = loaded
    short = copy.copy(model)
    text = replace(model.spec.text, max_positions=len(prompts[1].tokens) + 2)
    short.spec, processor = replace(model.spec, text=text), copy.copy(processor)
    processor.stop_tokens = set()
    assert len(generations(short, processor, prompts[1:2], 2**17)[0].tokens) == 2


def generated(tokens, limit):
    generation = Generation(0, limit, None)
    count = 0
    while not generation.is_finished:
        generation.append(tokens[count], 0.0, is_stop=count == len(tokens) - 1)
        count += 1
    return generation.tokens, generation.is_looped, count


def test_a_loop_is_stopped_and_cut_back_to_its_first_repeat():
    assert generated([1, 2, *[7, 8, 9] * 200], limit=256) == ([1, 2, 7, 8, 9], True, 136)
    late = [*range(10, 210), *[7, 8] * 200]
    assert generated(late, limit=256) == (late[:202], True, 256)


def test_repeats_that_a_right_answer_may_hold_are_no_loop():
    table = [1, *[7, 8] * 60, 2]
    assert generated(table, limit=2 * len(table)) == (table, False, len(table))
    twice = [*range(40), *range(40), *range(100, 200)]
    assert generated(twice, limit=80) == (twice[:80], False, 80)


def test_a_prefill_counts_every_image_of_rows_that_share_their_first(loaded):
    family, side = family_of(loaded[0].spec), loaded[0].spec.vision.tile_size
    shared, *pages = (replace(TiledImage.blank(side), content=n) for n in range(13))
    requests = [Request(0, Sample([5], [False], [shared, page]), 1) for page in pages]
    limits = Limits(99, 99, prefill_tokens=5 * family.image_sizes([shared.canvas]).encoder_tokens)
    assert list(map(len, prefill_batches(requests, family, limits))) == [4, 4, 4]
