"""What the benchmark needs from each trainer."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch

from tiletune.distributed.mesh import World


@dataclass(frozen=True)
class Settings:
    folder: Path
    world: World
    answer: str
    micro_batch_size: int
    recompute: Literal[
        False, "default", "full"
    ]  # "full" is for tiletune, whose "default" is selective
    fsdp: bool  # or else every rank holds all the weights


Step = Callable[[], torch.Tensor]  # on a whole dataset. It returns the loss


@dataclass(frozen=True)
class Contender:
    optimizer: torch.optim.Optimizer
    steps_on: Callable[[Path], Step]
    gradient_bytes: int = 0  # that it holds between steps
