"""Reads the settings, scores and cost from the folder of a run or an evaluation."""

import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from checkpoint.run_layout import BEST, COST, FINAL, RECORD, exported_step
from checkpoint.spec import Resolution
from tiletune.data.files.same_name import natural_order
from tiletune.errors import UserError
from tiletune.inference.evaluate.results import OVERRIDDEN, SCORES, is_unedited
from tiletune.inference.metrics import MEASURES, is_custom
from tiletune.inference.records import PREDICTIONS, Record
from tiletune.migrations.run_v1 import migrated_record
from tiletune.training.outputs.metrics import read_metrics
from tiletune.training.validation.best import stated_validation

COST_KEY, SCORED_AGAINST = "gflop_per_image", "scored against"
_FIGURES = ("loss", *MEASURES, "json_valid", "accuracy")


@dataclass(frozen=True)
class Entry:
    name: str
    settings: dict[str, Any]
    figures: dict[str, float]
    scored_on: object  # equal for entries whose scores are of the same rows. None if unknown
    predictions: Path | None = None  # an evaluation's
    overridden: str = ""  # the image keys in which an evaluation differs from its checkpoint

    @property
    def resolution(self) -> Resolution:
        return Resolution.among(self.settings, "model.")

    @property
    def title(self) -> str:
        return f"{self.name} at {self.resolution}"

    def replies(self) -> list[Record]:
        assert self.predictions
        lines = map(json.loads, self.predictions.read_bytes().splitlines())
        return [line for line in lines if Resolution.among(line) == self.resolution]


def read_entries(folders: Sequence[Path]) -> list[Entry]:
    """A folder that is neither a run nor an evaluation, such as a sweep's, is searched for them."""
    found = list(dict.fromkeys(inner for folder in folders for inner in _within(folder)))
    parent = os.path.commonpath([os.path.dirname(os.path.abspath(folder)) for folder in found])
    entries: list[Entry] = []
    for folder in found:
        name = os.path.relpath(folder, parent)
        try:
            entries += _of_run(folder, name) if (folder / RECORD).exists() else ()
            entries += _of_evaluation(folder, name) if (folder / SCORES).exists() else ()
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise UserError(
                f"The results in {folder} are damaged, or not tiletune's ({error!r}). "
                "Leave that folder out."
            ) from error
    return entries


def _within(folder: Path) -> list[Path]:
    def has_results(path: Path) -> bool:
        return os.path.isfile(path / RECORD) or os.path.isfile(path / SCORES)

    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder. Give the output_dir of train or of eval.")
    if os.path.isfile(folder / RECORD):
        return [folder]
    inner = sorted(folder.glob("*"), key=natural_order)
    if found := list(filter(has_results, (folder, *inner))):
        return found
    raise UserError(f"{folder} holds no run and no evaluation. Give the output_dir of one.")


def _of_evaluation(folder: Path, name: str) -> Iterator[Entry]:
    for scores in json.loads((folder / SCORES).read_bytes()):
        size = scores["tile_size"]  # null for replies that were made elsewhere
        settings = ({"model.tile_size": size} if size else {}) | scores.get("settings", {})
        fingerprint = settings.pop("fingerprint", None)
        settings[SCORED_AGAINST] = "answers"
        settings.pop("model", None)  # redundant with checkpoint.path
        keys = (*_FIGURES, *filter(is_custom, scores), COST_KEY)
        figures = {key: scores.get(key) for key in keys}
        scored_on = fingerprint and (fingerprint, scores["replies"])
        predictions = folder / PREDICTIONS if is_unedited(folder) else None
        overridden = settings.pop(OVERRIDDEN, "")
        yield Entry(name, settings, _known(figures), scored_on, predictions, overridden)


def _of_run(folder: Path, name: str) -> Iterator[Entry]:
    """An entry for the run's last validation, and one for best/ if that is another step."""
    record = migrated_record(json.loads((folder / RECORD).read_bytes()), folder)
    identity, settings = record["identity"], record["settings"]
    for key in ("model.tile_size", "model.max_tiles", "model.max_pixels", "model.numerics"):
        if key in identity:
            settings[key] = identity[key]
        else:  # the family has no such key
            settings.pop(key, None)
    cost = json.loads((folder / COST).read_bytes()) if (folder / COST).exists() else {}
    scored_on = identity["validation_data"]
    if fraction := identity["validation.fraction"]:
        scored_on = scored_on, fraction, identity["validation.by"], identity["train.seed"]
    if teacher := identity.get("teacher"):
        scored_on = scored_on, teacher
    settings[SCORED_AGAINST] = "the teacher" if teacher else "answers"

    def entry(title: str, step: Any) -> Entry:
        custom = (key.removeprefix("val_") for key in step if is_custom(key))
        figures = {key: step.get(f"val_{key}") for key in (*_FIGURES, *custom)}
        known = _known({"step": step.get("step"), **figures, **cost})
        return Entry(title, settings, known, (scored_on, step.get("val_samples")))

    steps = read_metrics(folder)
    validated = [step for step in steps if step.get("val_loss") is not None]
    exported = exported_step(folder) or (len(steps) if (folder / FINAL).is_dir() else 0)
    unfinished = "" if exported == len(steps) else " (unfinished)"
    last = (validated or steps or [{}])[-1]
    if best := stated_validation(folder):
        yield entry(f"{name}/{BEST}", best)
        if best["step"] != last.get("step") or unfinished:
            yield entry(name + (unfinished or f"/{FINAL}"), last)
        return
    yield entry(name + unfinished, last)
    # The best/ of a run of version 1 does not state its scores.
    metric = f"val_{settings.get('validation.metric', 'loss')}"
    scored = [step for step in validated if metric in step]
    if scored and settings["validation.keep_best"] and (folder / BEST).is_dir():
        best = (min if metric == "val_loss" else max)(scored, key=lambda step: step[metric] or 0)
        if best is not last:
            yield entry(f"{name}/{BEST}", best)


def _known(figures: dict[str, Any]) -> dict[str, float]:
    return {key: float(value) for key, value in figures.items() if value is not None}
