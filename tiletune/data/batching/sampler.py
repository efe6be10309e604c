"""The batch sampler. A step's samples depend on the seed and the step, never on the mesh."""

from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class BatchOrder:
    """Each epoch holds every sample once, so its last batch may be short."""

    samples: Indices = field(repr=False)
    batch_size: int
    seed: int | None  # None keeps the order
    # Each sample's group id, below len(samples). Samples of one group are shuffled together.
    groups: Indices | None = field(default=None, repr=False)

    @property
    def steps_per_epoch(self) -> int:
        return -(-len(self.samples) // self.batch_size)

    def batch(self, step: int) -> list[int]:
        """Steps count from 1."""
        epoch, index = divmod(step - 1, self.steps_per_epoch)
        span = slice(index * self.batch_size, (index + 1) * self.batch_size)
        return list(map(int, self.samples[_positions(self, epoch)[span]]))


def hold_out(row_ids: Indices, fraction: float, seed: int) -> tuple[Indices, Indices]:
    """Split into training and validation samples. All repeats of a row fall on one side."""
    rows, first_sample = np.unique(row_ids, return_index=True)
    chosen = _generator(seed).permutation(len(rows))[: max(round(fraction * len(rows)), 1)]
    return np.flatnonzero(~np.isin(row_ids, rows[chosen])), np.sort(first_sample[chosen])


@lru_cache(maxsize=2)  # training's and validation's
def _positions(order: BatchOrder, epoch: int) -> Indices:
    count = len(order.samples)
    rng = None if order.seed is None else _generator(order.seed, epoch)
    positions = rng.permutation(count) if rng else np.arange(count)
    if order.groups is None:
        return positions
    group_order = rng.permutation(count) if rng else positions
    return positions[group_order[order.groups[positions]].argsort(kind="stable")]


def _generator(seed: int, *more: int) -> np.random.RandomState:
    # Unlike Generator's, this stream is frozen, so a run resumes the same after a numpy upgrade.
    return np.random.RandomState([seed % 2**32, *more])
