"""What the tests of GGUF exports share."""

import os

import torch
from gguf import GGUFReader
from PIL import Image

from tests.support.tiny import PHOTOS
from tiletune.cli import main

EXACT = ("-t", "1", "-c", "512", "-np", "1", "-fa", "off", "-ctk", "f32", "-ctv", "f32")
EXACT += ("--no-warmup",)
# By numerics. CI installs b9222 alone. docs/testing.md says how to add the later build.
BUILDS = {"llama.cpp-b9222": "llama-server"}
if later := os.environ.get("LATER_LLAMA_SERVER"):
    BUILDS["llama.cpp"] = later


def convert(*arguments):
    main(["convert", *map(str, arguments)])


def tensor_types(path):
    return {tensor.name: tensor.tensor_type.name for tensor in GGUFReader(path).tensors}


def write_photo(path, size):
    Image.open(PHOTOS[0]).resize(size).save(path)
    return path


def likeliest(step):
    """By token id, the log-probabilities that llama-server lists for one token of a reply."""
    return {token["id"]: token["logprob"] for token in step["top_logprobs"]}


def assert_same_probabilities(found, logits):
    expected = logits.log_softmax(0)
    assert max(found, key=found.get) == expected.argmax()
    torch.testing.assert_close(
        torch.tensor(list(found.values())),
        expected[list(found)],
        atol=3e-3,  # llama.cpp looks GELU up in a table of fp16
        rtol=0,
    )
