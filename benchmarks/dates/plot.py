"""Accuracy against cost, as a picture."""

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

Figures = dict[str, float]


def plot(results: dict[str, Figures], path: Path) -> None:
    figure = Figure(figsize=(7, 3), layout="constrained")
    axes = figure.subplots()

    def mark(name: str, gflop: float, accuracy: float, colour: str, fill: str) -> None:
        axes.plot(gflop, accuracy, "o", color=colour, markerfacecolor=fill, markersize=8)
        side = -1 if colour == "C7" else 1
        axes.annotate(
            f"{name}: {accuracy:.0%}",
            (gflop, accuracy),
            xytext=(9 * side, 0),
            textcoords="offset points",
            ha="left" if side > 0 else "right",
            va="center",
        )

    for name, row in results.items():
        colour = "C0" if "seconds" in row else "C7"
        mark(name, row["flops"] / 1e9, row["exact"], colour, colour)
        if "seconds" not in row:  # it was never taught to answer with the date alone
            mark("anywhere in its reply", row["flops"] / 1e9, row["held"], colour, "white")
    axes.set(xlabel="GFLOP per image", ylabel="dates read exactly", ylim=(0, 1.05))
    axes.set(title="SmolVLM-256M on receipts from unseen shops", xlim=(0, None))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(alpha=0.3)
    figure.savefig(path, dpi=110)
