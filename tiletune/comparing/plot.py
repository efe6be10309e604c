"""Accuracy against cost per image."""

import io
import warnings
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from PIL import Image

from tiletune.comparing.entries import Entry
from tiletune.comparing.table import FIGURES
from tiletune.errors import UserError, printable

_COST, _AUTHOR = "gflop_per_image", "tiletune compare"


def plottable(entries: Sequence[Entry]) -> tuple[list[Entry], list[str]]:
    """Those with a cost and a score, and the scores to plot. The loss stands in for accuracy."""
    for measures in (["exact_match", "anls"], ["accuracy"], ["loss"]):
        if points := [entry for entry in entries if entry.figures.keys() >= {_COST, *measures}]:
            return points, measures
    return [], []


def save_plot(entries: Sequence[Entry], measures: Sequence[str], path: Path) -> None:
    """A line joins the entries that no cheaper one matches."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

    entries = sorted(entries, key=lambda entry: entry.figures[_COST])
    figure = Figure(figsize=(5 * len(measures) + 1, 4.4 + 0.2 * len(entries)), layout="constrained")
    for axes, measure in zip(
        figure.subplots(ncols=len(measures), squeeze=False)[0], measures, strict=True
    ):
        points = [(entry.figures[_COST], entry.figures[measure]) for entry in entries]
        axes.plot(*zip(*_frontier(points, measure), strict=True), color="0.75")
        marks = [
            axes.plot(*point, "osD^v"[i // 10 % 5], ms=8, clip_on=False)[0]
            for i, point in enumerate(points)
        ]
        for entry, point in zip(entries, points, strict=True):
            size = f"{entry.settings['model.tile_size']} px"
            axes.annotate(size, point, (0, 8), textcoords="offset points", ha="center", fontsize=8)
        axes.set(xlabel=FIGURES[_COST][0], ylabel=FIGURES[measure][0])
        axes.set_xlim(0, 1.12 * points[-1][0])
        axes.set_ylim(0, 1.12 * (max(score for _, score in points) or 1))
        axes.grid(alpha=0.3)
        if measure in ("exact_match", "accuracy"):
            axes.yaxis.set_major_formatter(PercentFormatter(1))
    labels = [printable(entry.name).replace("$", r"\$") for entry in entries]
    figure.legend(marks, labels, loc="outside lower left", frameon=False)
    content = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):  # of letters that the font lacks
        figure.savefig(content, format="png", dpi=120, metadata={"Software": _AUTHOR})
    try:
        path.write_bytes(content.getvalue())
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}. Give --plot FILE.") from error


def check_plot_path(path: Path) -> None:
    if path.suffix.lower() != ".png":
        raise UserError(f"--plot is {path}. Give a name that ends in .png.")
    with suppress(OSError), Image.open(path) as earlier:
        if earlier.info.get("Software") == _AUTHOR:
            return
    if path.exists():
        raise UserError(f"compare would replace {path}, which it did not write. Give --plot FILE.")


def _frontier(points: list[tuple[float, float]], measure: str) -> list[tuple[float, float]]:
    sign = -1 if measure == "loss" else 1
    kept: list[tuple[float, float]] = []
    for cost, score in sorted(points, key=lambda point: (point[0], -sign * point[1])):
        if not kept or sign * score > sign * kept[-1][1]:
            kept.append((cost, score))
    return kept
