"""The checkpoints and the datasets that every trainer reads."""

import json
import random
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from benchmarks.gpu.workloads import BATCH_SIZE, Workload
from benchmarks.throughput.workload import SMOLVLM
from benchmarks.whole_11b import write_checkpoint, write_random_weights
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


class Inputs(NamedTuple):
    checkpoint: Path
    dataset: Path


def write_inputs(
    folder: Path,
    workloads: Collection[Workload],
    models: set[str],
    llama: Path | None,
    smolvlm: Path | None,
) -> tuple[dict[Workload, Inputs], dict[str, Path]]:
    """The inputs of each workload, and the checkpoints of their models and of `models`."""
    rows: dict[str, int] = {}
    for workload in workloads:  # enough that no run reaches a second epoch
        steps = max(workload.train_steps, workload.peer_steps.total)
        rows[workload.dataset] = max(rows.get(workload.dataset, 0), steps * BATCH_SIZE)
    with ThreadPoolExecutor() as pool:
        datasets = {name: pool.submit(write_dataset, folder, name, n) for name, n in rows.items()}
        checkpoints = write_checkpoints(
            folder, models | {w.model for w in workloads}, llama, smolvlm
        )
        inputs = {w: Inputs(checkpoints[w.model], datasets[w.dataset].result()) for w in workloads}
    return inputs, checkpoints


def write_checkpoints(
    folder: Path, models: set[str], llama: Path | None, smolvlm: Path | None
) -> dict[str, Path]:
    paths = {model: folder / model for model in ("llama", "smolvlm", "smolvlm-256px")}
    if models - {"llama"}:  # first, since a download can fail
        released = smolvlm or find_folder(SMOLVLM, weights=True)
        if holds_model(released):
            paths["smolvlm"] = released
        else:
            write_random_weights(describe(str(released)), paths["smolvlm"])
    if "smolvlm-256px" in models:
        source = open_source(str(paths["smolvlm"]))
        tile_size = min(256, source.description.spec.vision.tile_size)
        convert(source, paths["smolvlm-256px"], "hf", tile_size=tile_size, max_tiles=1)
    if llama:
        paths["llama"] = llama
    elif "llama" in models:
        write_checkpoint(paths["llama"])
    return paths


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
