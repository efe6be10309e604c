"""The interface through which every checkpoint format is read."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal, Protocol

import torch

from checkpoint.assets.bundle import Assets
from checkpoint.spec import ModelSpec
from checkpoint.storage.regions import Segments, read_slices, stored_dtype
from tiletune.distributed.shards import Slices

Format = Literal["hf", "meta", "torchtune", "dcp", "gguf"]


@dataclass(frozen=True)
class Description:
    """A checkpoint's metadata: everything but its weights."""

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

    def read(self, name: str, slices: Slices) -> torch.Tensor:
        """A slice of one tensor, on the CPU, in its stored dtype."""


@dataclass(frozen=True)
class WrappedSource:
    """Base class for a source that overrides `read` of another source."""

    base: Source

    @property
    def description(self) -> Description:
        return self.base.description

    @property
    def dtypes(self) -> Mapping[str, torch.dtype]:
        return self.base.dtypes


@dataclass(frozen=True)
class SegmentSource:
    description: Description
    segments: Segments

    @cached_property
    def dtypes(self) -> Mapping[str, torch.dtype]:
        return {name: stored_dtype(segments) for name, segments in self.segments.items()}

    def read(self, name: str, slices: Slices) -> torch.Tensor:
        return read_slices(self.segments[name], slices)
