"""Accuracy against cost, as a picture."""

from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter


class Point(NamedTuple):
    size: str
    is_release: bool
    scores: dict[str, float]


def plot(points: Sequence[Point], path: Path) -> None:
    """A dot for each seed, and a line through each size's mean."""
    figure = Figure(figsize=(7, 3.2), layout="constrained")
    axes, curve = figure.subplots(), []
    for (size, is_release), seeds in groupby(points, lambda point: point[:2]):
        costs, held = zip(
            *((p.scores["flops"] / 1e9, p.scores["held"]) for p in seeds), strict=True
        )
        axes.plot(costs, held, "o", color="C7" if is_release else "C0")
        name = f"the release,\n{size}" if is_release else size
        above = {"xytext": (4, 7), "textcoords": "offset points"}
        axes.annotate(name, (fmean(costs), max(held)), ha="right", **above)  # type: ignore[arg-type]
        curve += [] if is_release else [(fmean(costs), fmean(held))]
    axes.plot(*zip(*sorted(curve), strict=True), color="C0")
    ticks = [15, 20, 30, 50, 100, 200]
    axes.set(xscale="log", xlim=(13, 320), ylim=(0.4, 1.1), title="SmolVLM-256M on unseen shops")
    axes.set(xlabel="GFLOP per image", ylabel="replies that hold the date")
    axes.set_xticks(ticks, map(str, ticks))
    axes.set_yticks([0.4, 0.6, 0.8, 1])
    axes.minorticks_off()
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(alpha=0.3)
    figure.savefig(path, dpi=110)
