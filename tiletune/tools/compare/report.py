"""What `tiletune compare` shows: a table of the entries, and a plot of accuracy against cost."""

import io
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from PIL import Image

from tiletune.display import Display
from tiletune.errors import UserError, gflop_text, printable
from tiletune.inference.metrics import LOWER_IS_BETTER, measures_among
from tiletune.tools.compare.entries import COST_KEY, SCORED_AGAINST, Entry

_AUTHOR = "tiletune compare"


def _columns(entries: Sequence[Entry]) -> dict[str, tuple[str, Callable[[float], str]]]:
    """The title and the formatter of each figure that any entry has."""
    known = dict.fromkeys(key for entry in entries for key in entry.figures)
    measures = {key: (title, style.format) for key, (title, style) in measures_among(known).items()}
    columns: dict[str, tuple[str, Callable[[float], str]]] = {
        "step": ("step", "{:,.0f}".format),
        "loss": ("loss", "{:.4f}".format),
        **measures,
        "accuracy": ("preference accuracy", "{:.1%}".format),
        "json_valid": ("valid JSON", "{:.1%}".format),
        COST_KEY: ("GFLOP per image", gflop_text),
    }
    return {key: column for key, column in columns.items() if key in known}


def _differing_keys(entries: Sequence[Entry]) -> list[str]:
    """Ignores a key's absence: an evaluation, for one, has no optimizer keys."""
    keys = dict.fromkeys(key for entry in entries for key in entry.settings)
    return [k for k in keys if len({repr(e.settings[k]) for e in entries if k in e.settings}) > 1]


def show_comparison(entries: Sequence[Entry], display: Display) -> None:
    keys = _differing_keys(entries)
    shown = _columns(entries)
    rows = []
    for entry in entries:
        figures = {k: shown[k][1](value) for k, value in entry.figures.items() if k in shown}
        settings = [str(entry.settings.get(key, "")) for key in keys]
        rows.append([entry.name, *settings, *(figures.get(key, "") for key in shown)])
    display.table(["", *keys, *(title for title, _ in shown.values())], rows)
    if any(entry.settings[SCORED_AGAINST] == "the teacher" for entry in entries):
        display.say("A distilled run's scores are its agreement with the teacher, not accuracy.")
    if len({entry.scored_on for entry in entries} - {None}) > 1:
        display.say("Warning: these were not all scored on the same rows.")
    if any(entry.figures.keys().isdisjoint(("anls", "accuracy")) for entry in entries):
        display.say(
            "A run shows its validation scores, and its accuracy only with validation.metric. "
            "`tiletune eval` scores one that has finished."
        )


def plottable(entries: Sequence[Entry]) -> tuple[list[Entry], list[str]]:
    """The entries with a cost and a score, and which scores to plot. The loss is the fallback."""
    for measures in (["exact_match", "anls"], ["accuracy"], ["loss"]):
        if points := [entry for entry in entries if entry.figures.keys() >= {COST_KEY, *measures}]:
            in_all = [key for key in points[0].figures if all(key in e.figures for e in points)]
            return points, list(measures_among(in_all)) or measures
    return [], []


def save_plot(entries: Sequence[Entry], measures: Sequence[str], path: Path) -> None:
    """Plots each score against cost, with a line along the Pareto frontier."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

    entries = sorted(entries, key=lambda entry: entry.figures[COST_KEY])
    titles = {key: _label(title) for key, (title, _) in _columns(entries).items()}
    rows, columns = -(-len(measures) // 2), min(len(measures), 2)
    figure = Figure(
        figsize=(5 * columns + 1, 4.4 * rows + 0.2 * len(entries)), layout="constrained"
    )
    for panel, measure in enumerate(measures, start=1):
        axes = figure.add_subplot(rows, columns, panel)
        points = [(entry.figures[COST_KEY], entry.figures[measure]) for entry in entries]
        axes.plot(*zip(*_frontier(points, measure), strict=True), color="0.75")
        marks = [
            axes.plot(*point, "osD^v"[i // 10 % 5], ms=8, clip_on=False)[0]
            for i, point in enumerate(points)
        ]
        for entry, point in zip(entries, points, strict=True):
            size = str(entry.resolution)
            axes.annotate(size, point, (0, 8), textcoords="offset points", ha="center", fontsize=8)
        axes.set(xlabel=titles[COST_KEY], ylabel=titles[measure])
        axes.set_xlim(0, 1.12 * points[-1][0])
        scores = [0, *(score for _, score in points)]  # a user's own may be negative
        axes.set_ylim(1.12 * min(scores), 1.12 * max(scores) if any(scores) else 1)
        axes.grid(alpha=0.3)
        if measure in ("exact_match", "cer", "wer", "accuracy"):
            axes.yaxis.set_major_formatter(PercentFormatter(1))
    labels = [_label(entry.name) for entry in entries]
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


def _label(text: str) -> str:
    """matplotlib would read the text between dollar signs as a formula."""
    return printable(text).replace("$", r"\$")


def _frontier(points: list[tuple[float, float]], measure: str) -> list[tuple[float, float]]:
    sign = -1 if measure in LOWER_IS_BETTER else 1
    kept: list[tuple[float, float]] = []
    for cost, score in sorted(points, key=lambda point: (point[0], -sign * point[1])):
        if not kept or sign * score > sign * kept[-1][1]:
            kept.append((cost, score))
    return kept
