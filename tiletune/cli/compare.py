"""tiletune compare: which setting is the cheapest that is good enough."""

import argparse
from importlib.util import find_spec
from pathlib import Path

_PLOT = "compare.png"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folders",
        nargs="+",
        type=Path,
        metavar="FOLDER",
        help="the output_dir of a run, of a sweep or of an evaluation",
    )
    parser.add_argument(
        "--plot",
        type=Path,
        metavar="FILE",
        help=f"where to draw accuracy against cost (default: {_PLOT}, in FOLDER if there is one)",
    )


def run(args: argparse.Namespace) -> None:
    from tiletune.display import Display
    from tiletune.tools.compare.cascade import show_cascades
    from tiletune.tools.compare.entries import read_entries
    from tiletune.tools.compare.report import check_plot_path, plottable, save_plot, show_comparison

    display, folders = Display(speaks=True), [folder.expanduser() for folder in args.folders]
    entries = read_entries(folders)
    show_comparison(entries, display)
    show_cascades(entries, display)
    points, measures = plottable(entries)
    if not points:
        display.say("There is no plot, since none of these has both a score and a cost.")
    elif find_spec("matplotlib") is None:
        display.say("For a plot of accuracy against cost, run `pip install matplotlib`.")
    else:
        path = args.plot or (folders[0] if len(folders) == 1 else Path()) / _PLOT
        check_plot_path(path)
        save_plot(points, measures, path)
        display.say(f"Wrote {path}")
