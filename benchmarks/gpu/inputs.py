"""The checkpoints and the datasets that every trainer reads."""

import json
import random
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from benchmarks.gpu.releases import write_gemma3_settings, write_qwen3_vl_settings
from benchmarks.gpu.workloads import BATCH_SIZE, Workload
from benchmarks.random_weights import write_random_weights
from benchmarks.throughput.workload import SMOLVLM
from benchmarks.whole_11b import write_checkpoint
from checkpoint.convert import convert
from checkpoint.open import describe, find_folder, holds_model, open_source
from tests.support.tiny import PHOTOS

_IMAGE_SIZES = {
    "pages": [(1240, 1754), (1700, 2200), (1654, 1240)],
    "crops": [(512, 512), (400, 400), (300, 300)],
}
_QUESTION_WORDS = (8, 40)
_ANSWER_WORDS = {"pages": (20, 200), "crops": (4, 12)}
_TEXT = "the total date shop invoice amount paid on a page with red table number of items tax due"
_GOLDEN_ANGLE = 137.508
_SETTINGS_WRITERS = {"gemma3": write_gemma3_settings, "qwen3-vl": write_qwen3_vl_settings}
MODELS = ("smolvlm", "llama", *_SETTINGS_WRITERS)  # SmolVLM is first, since its download can fail


class Inputs(NamedTuple):
    checkpoint: Path
    dataset: Path


def write_inputs(
    folder: Path,
    workloads: Collection[Workload],
    models: set[str],
    given: Mapping[str, Path],
) -> tuple[dict[Workload, Inputs], dict[str, Path]]:
    """The inputs of each workload, and the checkpoints of their models and of `models`."""
    rows: dict[str, int] = {}
    for workload in workloads:  # enough that no run reaches a second epoch
        steps = max(workload.train_steps, workload.peer_steps.total)
        rows[workload.dataset] = max(rows.get(workload.dataset, 0), steps * BATCH_SIZE)
    with ThreadPoolExecutor() as pool:
        datasets = {name: pool.submit(write_dataset, folder, name, n) for name, n in rows.items()}
        checkpoints = write_checkpoints(folder, models | {w.model for w in workloads}, given)
        inputs = {w: Inputs(checkpoints[w.model], datasets[w.dataset].result()) for w in workloads}
    return inputs, checkpoints


def write_checkpoints(folder: Path, models: set[str], given: Mapping[str, Path]) -> dict[str, Path]:
    """`given` has the user's own folders, by the names in MODELS."""
    needed = {model.removesuffix("-256px") for model in models}
    paths = {m: _checkpoint(m, folder / m, given.get(m)) for m in MODELS if m in needed}
    if "smolvlm-256px" in models:
        source = open_source(str(paths["smolvlm"]))
        tile_size = min(256, source.description.spec.vision.tile_size)
        paths["smolvlm-256px"] = folder / "smolvlm-256px"
        convert(source, paths["smolvlm-256px"], "hf", tile_size=tile_size, max_tiles=1)
    return paths


def _checkpoint(model: str, destination: Path, given: Path | None) -> Path:
    """A folder that has weights already, or else `destination` with random ones."""
    if given:
        source = given
    elif model == "smolvlm":
        source = find_folder(SMOLVLM, weights=True)
    elif model == "llama":
        write_checkpoint(destination)
        return destination
    else:
        source = write_settings(destination.parent, model)
    if holds_model(source):
        return source
    write_random_weights(describe(str(source)), destination)
    return destination


def write_settings(folder: Path, model: str) -> Path:
    """A checkpoint without weights, whose tokenizer knows the datasets' words."""
    settings = folder / f"{model}-settings"
    _SETTINGS_WRITERS[model](settings, _TEXT.split())
    return settings


def write_dataset(folder: Path, name: str, rows: int) -> Path:
    """No two images are the same, since tiletune would encode them once."""
    photo = Image.open(PHOTOS[0])
    photos = [photo.resize(size) for size in _IMAGE_SIZES[name]]
    rng, words = random.Random(0), _TEXT.split()

    def text(row: int, shortest: int, longest: int) -> str:
        # The first step sweeps the lengths, so that a short warm-up meets the padded shapes.
        fraction = row / (BATCH_SIZE - 1) if row < BATCH_SIZE else rng.random()
        return " ".join(rng.choices(words, k=round(shortest + fraction * (longest - shortest))))

    path = folder / f"{name}.jsonl"
    with path.open("w") as file:
        for row in range(rows):
            image = f"{name}-{row}.jpg"
            photos[row % len(photos)].rotate(row * _GOLDEN_ANGLE).save(folder / image)
            question, answer = text(row, *_QUESTION_WORDS), text(row, *_ANSWER_WORDS[name])
            print(json.dumps({"image": image, "question": question, "answer": answer}), file=file)
    return path
