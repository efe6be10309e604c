"""tiletune's model in this process, with no mesh."""

from dataclasses import replace

import torch

from checkpoint.load import load_weights
from checkpoint.open import open_source
from tiletune.models.common.sample_packing import token_indices
from tiletune.models.registry import family_of


def load_model(folder, numerics=None):
    source = open_source(str(folder))
    spec = source.description.spec
    spec = replace(spec, numerics=numerics or spec.numerics)
    with torch.device("meta"):
        model = family_of(spec).build()
    load_weights(source, spec, model.to_empty(device="cpu").weights())
    return model


@torch.no_grad()
def all_logits(model, samples, normalization):
    """One [tokens, vocabulary] per sample, from a single packed pass."""
    inputs = family_of(model.spec).pack(samples, normalization)
    logits = model(replace(inputs, logits_to_keep=torch.arange(len(inputs.input_ids))))
    return [logits[rows.all] for rows in token_indices(samples)]
