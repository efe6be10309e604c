"""What the benchmark needs from each trainer."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from tiletune.parallel.world import World


@dataclass(frozen=True)
class Settings:
    folder: Path
    world: World
    answer: str
    batch_size: int
    micro_batch_size: int
    recompute: bool
    fsdp: bool  # or else every rank holds all the weights


@dataclass(frozen=True)
class Steps:
    """On one dataset. `train` returns its share of the loss."""

    train: Callable[[], torch.Tensor]
    encoder: Callable[[], None]  # forward and backward, of the encoder alone


@dataclass(frozen=True)
class Contender:
    optimizer: torch.optim.Optimizer
    steps_on: Callable[[Path], Steps]
