"""What every checkpoint format offers to a reader."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal, Protocol

import torch

from checkpoint.assets.bundle import Assets
from checkpoint.spec import ModelSpec
from checkpoint.storage.regions import Blocks, read_box, stored_dtype
from tiletune.distributed.shards import Box

Format = Literal["hf", "meta", "torchtune", "dcp", "gguf"]


@dataclass(frozen=True)
class Description:
    """A checkpoint apart from its weights."""

    folder: Path
    format: Format
    spec: ModelSpec
    assets: Assets


class Source(Protocol):
    """Weights on disk, under the names and shapes of `tensor_shapes(description.spec)`."""

    @property
    def description(self) -> Description: ...

    @property
    def dtypes(self) -> Mapping[str, torch.dtype]:
        """Each tensor's dtype in the original checkpoint, which an export restores."""

    def read(self, name: str, box: Box) -> torch.Tensor:
        """One box of one tensor, on the CPU, at the precision it is stored in."""


@dataclass(frozen=True)
class BlockSource:
    description: Description
    blocks: Blocks

    @cached_property
    def dtypes(self) -> Mapping[str, torch.dtype]:
        return {name: stored_dtype(blocks) for name, blocks in self.blocks.items()}

    def read(self, name: str, box: Box) -> torch.Tensor:
        return read_box(self.blocks[name], box)
