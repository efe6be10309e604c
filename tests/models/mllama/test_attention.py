from dataclasses import replace

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.models.mllama.processing_mllama import (
    convert_sparse_cross_attention_mask_to_dense,
    get_cross_attention_token_mask,
)

from checkpoint.open import describe
from tiletune.data.sample import Sample, TiledImage
from tiletune.models.common.attention import attend
from tiletune.models.registry import family_of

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
    inputs, located = family_of(spec).pack_and_locate(samples, PLAIN, force_encoder=True)
    tokens = spec.vision.tokens_per_tile
    tiles = len(inputs.images.to_tile_order) // tokens
    # With equal scores and one-hot values, a row's output is non-zero at the tiles it sees.
    values = torch.eye(tiles).repeat_interleave(tokens, dim=0).unsqueeze(1)
    cross, weights = inputs.cross, torch.zeros(len(inputs.input_ids), tiles)
    queries = torch.zeros(len(cross.attends), 1, tiles)
    attended = attend(queries, torch.zeros_like(values), values, cross.attention)[:, 0]
    weights[: len(queries)] = attended * cross.sees_image
    by_sample = (weights > 0).split([len(s.tokens) for s in samples])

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


def test_rows_that_share_an_image_gather_its_states_once_for_each_view_of_it(tiny):
    spec = describe(str(tiny())).spec
    image = replace(TiledImage.blank(spec.vision.tile_size), content=7)
    texts = ([0, question, spec.image_token_id, 1] for question in range(1, 17))
    samples = [Sample(tokens, [False, False, False, True], [image]) for tokens in texts]
    keys = family_of(spec).pack(samples, PLAIN).cross.attention.key_index
    # The text before the image sees all four tiles, and the text after it the real one.
    assert len(keys) == (4 + 1) * spec.vision.tokens_per_tile
