"""One table of what differs between entries, and of how each did."""

from collections.abc import Callable, Sequence

from tiletune.comparing.entries import Entry
from tiletune.display import Display
from tiletune.errors import gflop_text

FIGURES: dict[str, tuple[str, Callable[[float], str]]] = {
    "step": ("step", "{:,.0f}".format),
    "loss": ("loss", "{:.4f}".format),
    "exact_match": ("exact match", "{:.1%}".format),
    "anls": ("ANLS", "{:.3f}".format),
    "accuracy": ("preference accuracy", "{:.1%}".format),
    "json_valid": ("valid JSON", "{:.1%}".format),
    "gflop_per_image": ("GFLOP per image", gflop_text),
}


def _differing_keys(entries: Sequence[Entry]) -> list[str]:
    """A key that an entry lacks, as an evaluation does the optimizer's, is no difference."""
    keys = dict.fromkeys(key for entry in entries for key in entry.settings)
    return [k for k in keys if len({repr(e.settings[k]) for e in entries if k in e.settings}) > 1]


def show_comparison(entries: Sequence[Entry], display: Display) -> None:
    keys = _differing_keys(entries)
    shown = {key: way for key, way in FIGURES.items() if any(key in e.figures for e in entries)}
    rows = [
        [
            entry.name,
            *(str(entry.settings.get(key, "")) for key in keys),
            *(
                text(entry.figures[k]) if k in entry.figures else ""
                for k, (_, text) in shown.items()
            ),
        ]
        for entry in entries
    ]
    display.table(["", *keys, *(title for title, _ in shown.values())], rows)
    if len({entry.scored_on for entry in entries} - {None}) > 1:
        display.say("Warning: these were not all scored on the same rows.")
    if any(entry.figures.keys().isdisjoint(("anls", "accuracy")) for entry in entries):
        display.say(
            "A run shows its validation scores, and its accuracy only with validation.metric. "
            "`tiletune eval` scores one that has finished."
        )
