"""Which input rows each output row of an interpolation reads. Pure arithmetic."""

from dataclasses import dataclass
from functools import lru_cache
from math import floor

from dtensor_ext._layout import Runs, join, within

_RADIUS = {"linear": 1, "cubic": 2, "lanczos": 3}
# Kernels find a row's position in float32. Near a boundary, take the rows on both sides.
_ROUNDING = 1e-6


@dataclass(frozen=True)
class Axis:
    """One spatial dim of one call."""

    kind: str  # a value of FILTERS in _ops.py
    input_size: int
    output_size: int
    align_corners: bool
    scale_factor: float | None

    def taps(self, row: int) -> range:
        """A range that contains every input row that output `row` reads."""
        ends = [end for step in self._steps() for end in self._reach(row, step)]
        slack = _ROUNDING * (max(ends) + 1)
        first, last = floor(min(ends) - slack), floor(max(ends) + slack)
        return range(
            min(max(first, 0), self.input_size - 1), min(max(last + 1, 1), self.input_size)
        )

    def _steps(self) -> list[float]:
        """Input rows per output row."""
        if self.align_corners:
            return [(self.input_size - 1) / (self.output_size - 1) if self.output_size > 1 else 0]
        by_size = self.input_size / self.output_size
        if not self.scale_factor:
            return [by_size]
        # At these two sizes, some kernels take a shortcut that ignores the factor.
        if self.output_size in (self.input_size, 2 * self.input_size):
            return [1 / self.scale_factor, by_size]
        return [1 / self.scale_factor]

    def _reach(self, row: int, step: float) -> tuple[float, float]:
        """The first and the last row read, before rounding down."""
        middle = (row + 0.5) * step
        if self.kind == "nearest":
            return row * step, row * step
        if self.kind == "nearest-exact":
            return middle, middle
        radius = _RADIUS[self.kind.removeprefix("antialiased ")]
        if self.kind.startswith("antialiased"):
            support = radius * max(step, 1)
            return middle - support + 0.5, middle + support - 0.5
        position = row * step if self.align_corners else middle - 0.5
        if radius == 1:
            position = max(position, 0)
        return position - radius + 1, position + radius


@lru_cache(maxsize=4096)
def rows_read(axis: Axis, outputs: Runs) -> Runs:
    return join(axis.taps(row) for run in outputs for row in run)


@lru_cache(maxsize=4096)
def rows_reading(axis: Axis, inputs: Runs) -> Runs:
    """The output rows whose gradients flow into `inputs`."""
    taps = enumerate(map(axis.taps, range(axis.output_size)))
    return join(range(row, row + 1) for row, read in taps if within(inputs, read.start, read.stop))
