"""The shipped configs at their real sizes, on rows that need no file."""

import random
from dataclasses import replace
from unittest.mock import patch

from checkpoint.open import describe, describe_gated
from tiletune.autotune.device import usable_bytes
from tiletune.autotune.hardware import GPUS
from tiletune.autotune.workload import workload_of
from tiletune.builder.preflight import target_of
from tiletune.config.load import compose_config
from tiletune.data.batching.bin_packing import assign_micro_batches
from tiletune.data.batching.micro_batches import pack_micro_batch
from tiletune.data.processor import Prepared
from tiletune.data.sample import Canvas, Sample, TiledImage
from tiletune.models.common.flops import decoder_layer_weights
from tiletune.models.registry import family_of
from tiletune.tools.plan.search import Job

PAGES = [(1240, 1754), (1700, 2200), (1654, 1240)]
CROPS = [(512, 512), (400, 400), (300, 300)]
MIXED = [(500, 375), (1024, 500), (1600, 1200)]
SMALL = ("model.tile_size=256", "model.max_tiles=1")
# The config, its keys, the images' sizes and the answers' least and most tokens.
WORKLOADS = {
    "11b_lora": ("11b_lora", (), PAGES, (20, 220)),
    "11b_qlora": ("11b_qlora", (), PAGES, (20, 220)),
    "smolvlm at 256 px": ("smolvlm_lora", SMALL, CROPS, (4, 14)),
    "smolvlm": ("smolvlm_lora", (), PAGES, (20, 220)),
}


def without_pixels():
    """For many steps, of which only the shapes matter."""
    blank = TiledImage.blank
    return patch.object(TiledImage, "blank", lambda _, *canvas: blank(1, *canvas))


class Rows:
    """Each has one image, a question of 8 to 40 tokens, and an answer."""

    def __init__(self, name, keys, sizes, answers, text_only=0.0):
        self.config = compose_config([*keys, "train.batch_size=16"], name)
        path = self.config.checkpoint.path
        self.source = describe_gated(path) or describe(path)
        self.spec = target_of(self.source, self.config).spec
        self.family = family_of(self.spec)
        self._sizes, self._answers, self._text_only = sizes, answers, text_only
        self._draws = random.Random(0)
        workload = workload_of([self.draw() for _ in range(128)], self.family)
        self.job = Job(self.source, self.spec, workload, 1, 1, GPUS["h100"])

    def draw(self):
        draws, family = self._draws, self.family
        images = int(draws.random() >= self._text_only)
        canvases = [family.canvas(*draws.choice(self._sizes))] * images
        marks = sum(family.image_text(c).count(family.chat.image_token) for c in canvases)
        prompt = [0] * 5 + [self.spec.image_token_id] * marks + [1] * draws.randint(8, 40)
        answer = draws.randint(*self._answers)
        supervised = [False] * len(prompt) + [True] * answer
        contents = (draws.getrandbits(64),) * images
        return [Prepared("", prompt + [2] * answer, supervised, [], canvases, False, contents)]

    def step_config(self, gibibytes=79.0):
        return self.job.step_config(self.config, usable_bytes(gibibytes * 2**30, ranks=1))

    def step(self, setting):
        """Its micro-batches, as a run would make them."""
        rows, packing = [self.draw() for _ in range(16)], setting.packing
        side = self.spec.vision.tile_size
        normalization = (1, 1, 1), (0, 0, 0)

        def sample(row):
            blanks = (TiledImage.blank(side, canvas) for canvas in row.canvases)
            images = [replace(i, content=c) for i, c in zip(blanks, row.contents, strict=True)]
            return [Sample(row.tokens, row.supervised, images)]

        return [
            pack_micro_batch(
                {index: sample(rows[index][0]) for index in members},
                *(self.spec, normalization, packing),
                encoder_runs=False,
            )
            for [members] in assign_micro_batches(rows, self.family, 1, packing.limit)
        ]


def executed_flops(family, batch):
    """Of a forward pass, from the shapes that it runs on: padding counts."""
    spec, text = family.spec, family.spec.text
    kv_weights, other_weights = decoder_layer_weights(text)
    cross_layers = family.image_sizes([]).cross_layers

    def attended(metadata):
        pairs = sum(queries * keys for queries, keys in metadata.seqlens)
        return pairs * text.hidden_size * (1 if metadata.causal else 2)

    layer = len(batch.input_ids) * (kv_weights + other_weights) + attended(batch.attention)
    products = (text.layers - cross_layers) * layer + len(
        batch.labels
    ) * text.vocab_size * text.hidden_size
    if batch.cross:
        layer = len(batch.cross.attends) * other_weights + attended(batch.cross.attention)
        products += cross_layers * layer
    flops = 2 * products
    for group in batch.images.attention.groups if batch.images else ():
        tiles = Canvas(1, group.real // spec.vision.tokens_per_tile, 1, 1)
        flops += group.sequences * family.forward_flops(0, [tiles])
    return flops
