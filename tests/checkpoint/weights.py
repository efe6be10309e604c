"""Whole checkpoints as dicts of tensors, for comparing them."""

import json

import torch
from safetensors.torch import load_file

from checkpoint.convert import convert
from checkpoint.load import load_weights
from checkpoint.open import open_source
from tiletune.models.registry import tensor_shapes


def converted(source, destination, format, **options):
    convert(open_source(str(source)), destination, format, **options)
    return destination


def loaded(folder, tile_size=None, max_tiles=None):
    source = open_source(str(folder))
    spec = source.description.spec.resized(tile_size, max_tiles)
    tensors = {name: torch.full(shape, torch.nan) for name, shape in tensor_shapes(spec).items()}
    load_weights(source, spec, tensors)
    return tensors


def safetensors_in(folder):
    """As the safetensors library reads them."""
    return {k: v for path in folder.glob("*.safetensors") for k, v in load_file(path).items()}


def assert_same_bits(actual, expected):
    assert actual.keys() == expected.keys()
    for key, tensor in expected.items():
        assert (actual[key].dtype, actual[key].shape) == (tensor.dtype, tensor.shape), key
        ours, theirs = (t.contiguous().view(torch.uint8) for t in (actual[key], tensor))
        assert torch.equal(ours, theirs), key


def edit_json(path, edit):
    content = json.loads(path.read_text())
    edit(content)
    path.write_text(json.dumps(content))
