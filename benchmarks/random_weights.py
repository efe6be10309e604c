"""Checkpoints with random bf16 weights, which are quick to write at any size."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import prod
from pathlib import Path

import torch

from checkpoint.convert import convert
from checkpoint.source import Description
from tiletune.distributed.shards import Slices, shape_of
from tiletune.models.gemma3.config import Gemma3Spec
from tiletune.models.registry import tensor_shapes


@dataclass(frozen=True)
class RandomSource:
    """Each tensor is a window at a random place in one pool, since drawing 10^10 takes minutes."""

    description: Description
    pool: torch.Tensor

    @property
    def dtypes(self) -> Mapping[str, torch.dtype]:
        return dict.fromkeys(tensor_shapes(self.description.spec), torch.bfloat16)

    def read(self, name: str, box: Slices) -> torch.Tensor:
        shape = torch.Size(shape_of(box))
        start = int(torch.randint(len(self.pool) - shape.numel(), ()))
        values = self.pool[start : start + shape.numel()].view(shape)
        if isinstance(self.description.spec, Gemma3Spec) and name.endswith(".scale"):
            return values  # its RMSNorms scale by 1 + weight
        # Norms scale by about 1, and gates are open.
        return values + 1 if len(shape) == 1 and not name.endswith("bias") else values


def write_random_weights(description: Description, folder: Path) -> None:
    torch.manual_seed(0)
    largest = max(map(prod, tensor_shapes(description.spec).values()))
    pool = torch.empty(largest * 8 // 7, dtype=torch.bfloat16).uniform_(-0.03, 0.03)
    convert(RandomSource(description, pool), folder, "hf")
