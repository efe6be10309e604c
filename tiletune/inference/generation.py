"""Token-by-token generation for a batch of prompts, with cached keys and values."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tiletune.data.processing.sample import Sample
from tiletune.families.mllama.image_inputs import ImageRows, Normalization
from tiletune.families.mllama.module import Mllama
from tiletune.model.attention import Attention, KVCache
from tiletune.model.attention_plan import Problem, plan_attention
from tiletune.model.inputs import Inputs, pack_samples, plan_cross_attention, visible_images
from tiletune.parallel.tensor_parallel import whole_logits


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int = 0

    def choose(self, logits: Tensor, generator: torch.Generator) -> list[int]:
        """Draws on the CPU, so that the ranks of a TP group draw alike."""
        if self.temperature == 0:
            return logits.argmax(dim=1).tolist()
        probabilities = (logits.float() / self.temperature).softmax(dim=1)
        ranked, tokens = probabilities.sort(dim=1, descending=True)
        nucleus = ranked * (ranked.cumsum(dim=1) - ranked < self.top_p)
        picks = torch.multinomial(nucleus.cpu(), 1, generator=generator)
        return tokens.cpu().gather(1, picks).flatten().tolist()


@dataclass
class _Sequence:
    cache_rows: Tensor
    images: Sequence[ImageRows]
    seen: Sequence[ImageRows]  # by new tokens, as by the prompt's last
    last_token: int = 0


@torch.no_grad()
def generate(
    model: Mllama,
    prompts: Sequence[Sample],
    normalization: Normalization,
    stop_tokens: Collection[int],
    sampling: Sampling,
) -> Iterator[dict[int, int]]:
    """For each position, the new token of every unfinished prompt. Stop tokens are included."""
    spec, device = model.spec, model.encoder.class_embedding.device
    inputs, images = pack_samples(prompts, spec, normalization)
    rows = torch.arange(len(inputs.tokens)).split([len(prompt.tokens) for prompt in prompts])
    inputs = replace(inputs, read_rows=torch.stack([own[-1] for own in rows]))
    image_rows = inputs.images.visible_rows if inputs.images else 0
    running = {}
    for index, prompt in enumerate(prompts):
        *_, (_, _, seen) = visible_images(prompt.tokens, spec.image_token_id)
        running[index] = _Sequence(rows[index], images[index], [images[index][i] for i in seen])

    generator = torch.Generator().manual_seed(sampling.seed)
    cached = len(inputs.tokens)
    with _caching(model):
        for _ in range(sampling.max_new_tokens):
            logits = model(inputs.to(device), whole_logits)
            chosen = dict(zip(running, sampling.choose(logits, generator), strict=True))
            yield chosen
            for index, token in chosen.items():
                running[index].last_token = token
                if token in stop_tokens:
                    del running[index]
            if not running:
                return
            inputs = _next_inputs(model, list(running.values()), cached, image_rows)
            cached += len(running)


def _next_inputs(
    model: Mllama, sequences: Sequence[_Sequence], cached: int, image_rows: int
) -> Inputs:
    """One row per sequence. Their keys join the cache after the `cached` rows it holds."""
    rows = torch.arange(len(sequences))
    positions = torch.tensor([len(sequence.cache_rows) for sequence in sequences])
    problems, spans = [], []
    for row, sequence in zip(rows.split(1), sequences, strict=True):
        keys = sequence.cache_rows = torch.cat([sequence.cache_rows, cached + row])
        problems.append(Problem(keys, ((row, len(keys)),)))
        spans.append((row, sequence.seen, sequence.images))
    tokens = torch.tensor([sequence.last_token for sequence in sequences])
    return Inputs(
        tokens=tokens,
        positions=positions,
        attention=plan_attention(problems, len(rows), cached + len(rows)),
        images=None,
        cross=plan_cross_attention(spans, image_rows, model.spec) if image_rows else None,
        read_rows=rows,
        labels=tokens[:0],
    )


@contextmanager
def _caching(model: Mllama) -> Iterator[None]:
    layers = [module for module in model.decoder.modules() if isinstance(module, Attention)]
    for layer in layers:
        layer.cache = KVCache()
    try:
        yield
    finally:
        for layer in layers:
            layer.cache = None
