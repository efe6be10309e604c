"""LoRA's low-rank update, independent of any file format."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch

from tiletune.distributed.shards import Slices


@dataclass(frozen=True)
class LowRank:
    """The update alpha / rank * B @ A to one linear layer."""

    rank: int
    alpha: float

    @property
    def scale(self) -> float:
        return self.alpha / self.rank


# Keyed by layer name, such as decoder.layers.0.attn.q_proj.
LoraLayers = Mapping[str, LowRank]


def factor_names(layer: str) -> tuple[str, str]:
    """The names of A, [rank, in], and B, [out, rank]."""
    return f"{layer}.lora_a.weight", f"{layer}.lora_b.weight"


def magnitude_name(layer: str) -> str:
    """The name of DoRA's magnitude vector, [out]."""
    return f"{layer}.lora_magnitude_vector"


def merge(
    weight: torch.Tensor, slices: Slices, a: torch.Tensor, b: torch.Tensor, scale: float
) -> torch.Tensor:
    """Add the update to `weight`, the part of a matrix at `slices`, in fp32. A and B are full."""
    rows, columns = b[slices[0]].to(weight.device), a[:, slices[1]].to(weight.device)
    return torch.addmm(weight.float(), rows.float(), columns.float(), alpha=scale)


def with_magnitudes(rows: torch.Tensor, magnitudes: torch.Tensor) -> torch.Tensor:
    """DoRA keeps only the direction of each merged row, and gives it a learned length."""
    lengths: torch.Tensor = torch.linalg.norm(rows, dim=1)
    return rows * (magnitudes.float() / lengths)[:, None]
