"""Datasets for training tests, and ways to run the recipe on them."""

import json
import os
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import torch
from PIL import Image
from safetensors.torch import load_file
from torch.distributed.tensor import DTensor

from checkpoint.errors import ExpectedError
from tests.support.tiny import PHOTOS
from tiletune.config.load import compose_config
from tiletune.distributed.collectives import all_gather_objects, on_every_rank, rank_and_size
from tiletune.recipes.finetune import finetune
from tiletune.training import train_step
from tiletune.training.outputs import report

RECIPE = Path(__file__).parents[2] / "recipes" / "finetune.py"
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
IMAGE = {"type": "image"}


def text(words):
    return {"type": "text", "text": words}


def chat(*contents, images=()):
    """Turns alternate, starting with the user's."""
    roles = ("user", "assistant")
    turns = [{"role": roles[i % 2], "content": content} for i, content in enumerate(contents)]
    return {"messages": turns, "images": list(images)}


# Names give rows x columns of tiles.
ROWS = [
    chat([IMAGE, text("What is it?")], "A dog on a board.", images=["1x1.png"]),
    chat("What is two and two?", "Four."),
    chat("Name a colour.", "Teal.", "Another?", "Ochre, then."),
    chat([text("Look: "), IMAGE, text(" Food?")], "Pasta.", images=["2x2.png"]),
    chat([IMAGE, IMAGE, text("Same?")], "No.", images=["1x2.png", "3x1.png"]),
    chat(
        *([IMAGE, text("First?")], "A dog.", [text("And "), IMAGE, text("?")], "A plate of pasta."),
        images=["1x1.png", "1x4.png"],
    ),
    chat([IMAGE, text("Wide or tall?")], "Wide.", images=["1x2.png"]),
]


def write_dataset(folder, rows=ROWS, tile_size=28, distinct=False):
    """train.jsonl beside real photos, sized to fill the tiles that their names state."""
    folder.mkdir(parents=True, exist_ok=True)
    for index, name in enumerate(sorted({name for row in rows for name in row["images"]})):
        height, width = (int(side) * tile_size - 3 for side in name[:3].split("x"))
        photo = Image.open(PHOTOS[index % 2]).convert("RGB").resize((width, height))
        if distinct:
            photo.putpixel((0, 0), (index, 0, 0))
        photo.save(folder / name)
    path = folder / "train.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def overrides(checkpoint, data, output, *more):
    """Later pairs win."""
    return [
        *(f"checkpoint.path={checkpoint}", f"data.path={data}", f"output_dir={output}"),
        *("data.workers=0", "optimizer.lr=1e-3", "train.batch_size=3"),
        "validation.by=row",  # tests validate on their training data
        *more,
    ]


def config_of(pairs):
    """Collective. Composing is slow, so of the ranks with the same keys, one does it."""
    first = all_gather_objects(pairs).index(pairs)
    composes = rank_and_size()[0] == first
    return on_every_rank(lambda: compose_config(pairs) if composes else None)[first]


def run_recipe(pairs, plot=False):
    """For Ranks.run. A tiny run takes no longer than its plot."""
    config = config_of(pairs)
    with nullcontext() if plot else patch.object(report, "plot_loss"):
        finetune(config)


def refusal(pairs):
    """For Ranks.run: the message with which the recipe refuses to go on."""
    try:
        run_recipe(pairs)
    except ExpectedError as error:
        return str(error)
    raise AssertionError("the run was not refused")


def torchrun_command(ranks, pairs):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    return [*launcher, f"--nproc-per-node={ranks}", str(RECIPE), *pairs]


def run_command(command, *, gpus_needed=None, **options):
    """On the CPU, unless `gpus_needed` is given and that many are present."""
    environment = dict(os.environ)
    if gpus_needed is None or torch.cuda.device_count() < gpus_needed:
        environment["CUDA_VISIBLE_DEVICES"] = ""
    words = list(map(str, command))
    return subprocess.run(
        words, capture_output=True, text=True, timeout=900, env=environment, **options
    )


def metrics(output, key=None):
    rows = [json.loads(line) for line in (Path(output) / "metrics.jsonl").read_text().splitlines()]
    return rows if key is None else [row[key] for row in rows if key in row]


def stored_tensors(folder):
    files = sorted(Path(folder).glob("*.safetensors"))
    assert files, f"{folder} has no weights"
    return {key: tensor for path in files for key, tensor in load_file(path).items()}


def whole_gradients(model):
    """Collective. Copies, since clipping changes gradients in place."""
    return {
        name: (weight.grad.full_tensor() if isinstance(weight, DTensor) else weight.grad).clone()
        for name, weight in model.trainable.items()
        if weight.grad is not None
    }


def last_gradients(pairs):
    found, clip = {}, train_step.clip_gradients

    def recording(model, limit):
        found.update(whole_gradients(model))
        return clip(model, limit)

    with patch.object(train_step, "clip_gradients", recording):
        run_recipe(pairs)
    return found
