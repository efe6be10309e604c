"""Which row of which dataset stands at each index of an epoch."""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Self

from tiletune.data.rows.conversation import MAX_EPOCH_GROWTH
from tiletune.errors import UserError


@dataclass(frozen=True)
class Mixture:
    sizes: tuple[int, ...]
    draws: tuple[int, ...]  # per epoch; a dataset with more draws than rows repeats
    interleaved: bool

    @classmethod
    def of(cls, sizes: Sequence[int], weights: Sequence[float | None]) -> Self:
        """With weights, the shortest epoch that has their proportions and holds every row."""
        if all(weight is None for weight in weights):
            return cls(tuple(sizes), tuple(sizes), interleaved=False)
        shares = [Fraction(1 if weight is None else weight) for weight in weights]
        scale = max(size / share for size, share in zip(sizes, shares, strict=True))
        draws = tuple(round(scale * share) for share in shares)
        if sum(draws) > MAX_EPOCH_GROWTH * sum(sizes):
            raise UserError(
                f"The weights in data.mix would repeat the {sum(sizes):,} rows over "
                f"{MAX_EPOCH_GROWTH:,} times in one epoch. Raise the smallest weight."
            )
        return cls(tuple(sizes), draws, interleaved=True)

    def __len__(self) -> int:
        return sum(self.draws)

    def locate(self, index: int) -> tuple[int, int]:
        """The dataset and its row."""
        remaining = len(self)
        if not 0 <= index < remaining:
            raise IndexError(f"index {index} is outside an epoch of {remaining} samples")
        for source, draws in enumerate(self.draws):
            # Each dataset takes evenly spaced indices among those that the earlier ones left.
            earlier, through = (
                -(-stop * draws // remaining) if self.interleaved else min(stop, draws)
                for stop in (index, index + 1)
            )
            if through > earlier:
                return source, earlier % self.sizes[source]
            index -= earlier
            remaining -= draws
        raise AssertionError("the last dataset takes every index that is left")
