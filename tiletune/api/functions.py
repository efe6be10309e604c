"""The commands as functions. They run in the calling process, and raise where a command exits."""

import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, Literal

from checkpoint.run_layout import ADAPTER, BEST, FINAL
from tiletune.errors import MAX_NEW_TOKENS, UserError, whole_number
from tiletune.exiting import quiet_dependencies

if TYPE_CHECKING:
    from PIL.Image import Image

    from tiletune.api.inputs import Picture
    from tiletune.api.loaded import LoadedModel
    from tiletune.config.schema import Config
    from tiletune.inference.custom_metric import MetricFunction
    from tiletune.inference.evaluate.results import Scores

Keys = str | Mapping[str, Any]  # "KEY=VALUE", or values by dotted or nested keys
ConfigName = str | os.PathLike[str]

_LARGEST_SIZE = 2**16
_INPUTS = ("checkpoint.path", "data.path")


@dataclass(frozen=True)
class Training:
    output_dir: Path
    final: Path | None
    adapter: Path | None
    best: Path | None
    metrics: list[dict[str, float | None]] = field(repr=False)  # of each step


@dataclass(frozen=True)
class Evaluation:
    scores: "list[Scores]"  # of each resolution
    report: Path | None  # if there is an output_dir
    predictions: list[dict[str, Any]] = field(repr=False)


def train(*keys: Keys, config: ConfigName = "finetune", **sections: Any) -> Training:
    """Fine-tune, or resume the run in output_dir. An interrupt saves the run first."""
    with _job(keys, sections, config, (*_INPUTS, "output_dir"), trains=True) as (settings, _):
        from tiletune.training.outputs.metrics import read_metrics

        try:
            import_module("tiletune.recipes.finetune").finetune(settings)
        except SystemExit:  # which the recipe raises only for a signal
            raise KeyboardInterrupt from None
    folder = Path(settings.output_dir).expanduser()
    final, adapter, best = (
        p if (p := folder / n).is_dir() else None for n in (FINAL, ADAPTER, BEST)
    )
    return Training(folder, final, adapter, best, read_metrics(folder))


def evaluate(
    *keys: Keys,
    config: ConfigName = "finetune",
    tile_sizes: int | Sequence[int] | None = None,
    max_pixels: int | Sequence[int] | None = None,
    max_new_tokens: int | None = None,
    turns: Literal["last", "all"] = "last",
    group_by: str | None = None,
    metric: "str | MetricFunction | None" = None,
    predictions: str | os.PathLike[str] | Iterable[Any] | None = None,
    **sections: Any,
) -> Evaluation:
    """Score a checkpoint, or `predictions` that were made elsewhere, on data with answers.

    Without output_dir, no file is kept.
    """
    if turns not in ("last", "all"):
        raise UserError(f"turns is {turns!r}. Use 'last' or 'all'.")
    tile_sizes = _sizes("tile_sizes", tile_sizes, _LARGEST_SIZE)
    max_pixels = _sizes("max_pixels", max_pixels, _LARGEST_SIZE**2)
    if predictions is not None and (tile_sizes or max_pixels or max_new_tokens is not None):
        raise UserError(
            "With predictions, no model runs. Leave out tile_sizes, max_pixels and max_new_tokens."
        )
    required = _INPUTS if predictions is None else ("data.path",)
    with _job(keys, sections, config, required, max_new_tokens) as (settings, scratch):
        from tiletune.api.inputs import function_name, predictions_file
        from tiletune.inference.custom_metric import CustomMetric
        from tiletune.inference.evaluate import job, results

        options: dict[str, Any] = {"turns": turns, "group_by": group_by}
        if callable(metric):
            options["metric"] = CustomMetric(function_name(metric), metric)
        elif metric is not None:
            options["metric"] = CustomMetric.load("metric", str(metric))
        if predictions is None:
            scores = job.evaluate(
                settings, tile_sizes, max_new_tokens, max_pixels=max_pixels, **options
            )
        else:
            path = predictions_file(predictions, scratch)
            scores = job.evaluate_predictions(settings, path, **options)
        folder = Path(settings.output_dir).expanduser()
        report = None if folder.is_relative_to(scratch) else folder / results.REPORT
        return Evaluation(scores, report, _predictions(folder, scratch))


def predict(
    *keys: Keys,
    config: ConfigName = "finetune",
    max_new_tokens: int | None = None,
    fallback: str | os.PathLike[str] | None = None,
    min_confidence: float | None = None,
    **sections: Any,
) -> list[dict[str, Any]]:
    """Each row with its `prediction`. With output_dir, they are kept there, and a call resumes."""
    with _job(keys, sections, config, _INPUTS, max_new_tokens) as (settings, scratch):
        from tiletune.inference.predict import job
        from tiletune.inference.predict.cascade import Cascade

        location = None if fallback is None else os.fspath(fallback)
        job.predict(settings, max_new_tokens, Cascade.of(location, min_confidence))
        return _predictions(Path(settings.output_dir).expanduser(), scratch)


def load(*keys: Keys, config: ConfigName = "finetune", **sections: Any) -> "LoadedModel":
    """A model to ask one question after another."""
    with _job(keys, sections, config, ("checkpoint.path",)) as (settings, _):
        from tiletune.api.loaded import LoadedModel

        return LoadedModel(settings)


def fit_image(image: "Picture", fit: str) -> "Image":
    """The square that data.image_fit makes of a PIL image or a file, to give to another runtime."""
    from tiletune.api.inputs import fitted_picture

    return fitted_picture(image, fit)


@contextmanager
def _job(
    keys: Sequence[Keys],
    sections: Mapping[str, Any],
    name: ConfigName,
    required: Sequence[str],
    max_new_tokens: int | None = None,  # for a function that answers rows
    trains: bool = False,
) -> Iterator[tuple["Config", Path]]:
    """The config, and a folder for what is not to be kept."""
    from tiletune.api.inputs import IN_MEMORY, as_overrides, saved_rows
    from tiletune.config.load import compose_config, for_inference

    if max_new_tokens is not None:
        whole_number("max_new_tokens", max_new_tokens, MAX_NEW_TOKENS)
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise UserError("tiletune's functions run on one rank. For several, use its commands.")
    quiet_dependencies()
    with TemporaryDirectory(prefix="tiletune-") as scratch:
        overrides, in_memory = as_overrides([*keys, sections])
        overrides = overrides if trains else for_inference(overrides, os.fspath(name))
        config = compose_config(overrides, os.fspath(name), required=required)
        config.output_dir = config.output_dir or os.path.join(scratch, "output")
        for key, rows in in_memory.items():
            if (section := getattr(config, key.removesuffix(".path"))).path == IN_MEMORY:
                output = Path(config.output_dir).expanduser()
                section.path = saved_rows(key, rows, Path(scratch), output)

        from tiletune.api.torch_state import own_torch_state
        from tiletune.distributed.mesh import join_ranks, local_device

        # With no limit, since the watchdog's answer to a stall is to end the process.
        with own_torch_state(), join_ranks(local_device(), math.inf):
            yield config, Path(scratch)


def _predictions(folder: Path, scratch: Path) -> list[dict[str, Any]]:
    from tiletune.inference.records import PREDICTIONS

    rows = list(map(json.loads, (folder / PREDICTIONS).read_bytes().splitlines()))
    for row in rows:
        if any(Path(image).is_relative_to(scratch) for image in row["images"]):
            del row["images"]  # copies that are about to be deleted
    return rows


def _sizes(name: str, given: int | Sequence[int] | None, largest: int) -> list[int]:
    if given is None:
        return []
    return [
        whole_number(name, size, largest)
        for size in (given if isinstance(given, Iterable) else [given])
    ]
