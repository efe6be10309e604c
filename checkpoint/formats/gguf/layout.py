"""What one GGUF file holds."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

DECODER_FILE, ENCODER_FILE = "model.gguf", "mmproj.gguf"


class Stored(NamedTuple):
    key: str
    rotary_heads: int = 0  # if llama.cpp wants each head's rows in pairs, and not in halves
    is_fp32: bool = False  # as vectors always are: llama.cpp adds and scales in no other type


@dataclass(frozen=True)
class Layout:
    architecture: str
    settings: Mapping[str, Any]
    tensors: Mapping[str, Stored]  # by the names of the model's parameters
    constants: Mapping[str, Tensor] = field(default_factory=dict)  # by key
