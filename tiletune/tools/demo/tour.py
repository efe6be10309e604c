"""The two demos. Each scores a model, resizes it, fine-tunes it and scores it again."""

import json
import shlex
from importlib.util import find_spec
from pathlib import Path

from rich.table import Table

from checkpoint.convert import convert
from checkpoint.open import open_source
from tiletune.builder.preflight import describe_target
from tiletune.cli.launch import run_finetune_here
from tiletune.config.load import compose_config
from tiletune.config.schema import MeshConfig
from tiletune.data.chat.template import today
from tiletune.data.dataset import open_dataset
from tiletune.data.processor import Processor
from tiletune.display import Display
from tiletune.distributed.collectives import all_or_none
from tiletune.distributed.mesh import join_world
from tiletune.inference.evaluate.job import evaluate
from tiletune.tools.demo.datasets import (
    NAMES,
    QUESTION,
    SHEET_SIZE,
    draw_receipts,
    write_sheets,
    write_split,
)
from tiletune.tools.demo.tiny_model import write_tiny_model
from tiletune.training.outputs.metrics import read_metrics

_SMALL, _LARGE = SHEET_SIZE // 4, SHEET_SIZE
_CONFIG, _TILE_SIZE, _HELD_OUT, _EPOCHS = "smolvlm_lora", 256, 24, 2


def take_tour(folder: Path, steps: int) -> None:
    """Collective. Running it again resumes."""
    data, random = folder / "sheets", folder / "untrained"
    small, large = (folder / f"tile-{size}" for size in (_SMALL, _LARGE))
    with join_world(MeshConfig()) as world:
        display = Display(speaks=world.rank == 0)
        with all_or_none():
            is_new = not random.exists()
            if world.rank == 0:
                write_sheets(data)
        if is_new:
            write_tiny_model(random, _SMALL, NAMES)

        display.say(f"1. Teach a random model to read tiny digits, with tiles of {_SMALL} px\n")
        run_finetune_here(_keys(random, data / "train.jsonl", small, f"train.steps={steps}"))
        before = _accuracy(small, data, [_SMALL, _LARGE])

        display.say(f"\n2. Resize its position tables to {_LARGE} px, and fine-tune\n")
        resize = (f"model.tile_size={_LARGE}", f"train.steps={steps}")
        run_finetune_here(_keys(small / "final", data / "train.jsonl", large, *resize))
        (after,) = _accuracy(large, data, [_LARGE])

        accuracy = {
            f"trained at {_SMALL} px": before[0],
            f"resized to {_LARGE} px, before fine-tuning": before[1],
            f"resized to {_LARGE} px, after fine-tuning": after,
        }
        display.say("\nHeld-out accuracy")
        display.facts({stage: f"{value:.1%}" for stage, value in accuracy.items()})
        if world.rank == 0 and find_spec("matplotlib"):
            _plot(small, large, accuracy, folder / "demo.png")
            display.say(f"\nWrote {folder / 'demo.png'}")
        display.say("\nNext, resize a real model in about ten minutes: tiletune demo --real")


def _keys(checkpoint: Path, data: Path, output: Path, *more: str) -> list[str]:
    return [
        *(f"checkpoint.path={checkpoint}", f"data.path={data}", f"output_dir={output}"),
        *("train.batch_size=32", "optimizer.lr=3e-3"),
        "train.trainable=[encoder,fusion,decoder]",
        *("mesh.reshard_after_forward=false", "data.workers=0", *more),
    ]


def _accuracy(run: Path, data: Path, tile_sizes: list[int]) -> list[float]:
    config = compose_config(_keys(run, data / "test.jsonl", run))
    return [row.exact_match for row in evaluate(config, tile_sizes, max_new_tokens=2, quiet=True)]


def _plot(small: Path, large: Path, accuracy: dict[str, float], path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

    figure = Figure(figsize=(9, 3), layout="constrained")
    curves, bars = figure.subplots(1, 2, width_ratios=(3, 2))
    first = 1
    for run, size in ((small, _SMALL), (large, _LARGE)):
        losses = [row["loss"] for row in read_metrics(run)]
        curves.semilogy(range(first, first + len(losses)), losses, label=f"{size} px", linewidth=1)
        first += len(losses)
    curves.set(xlabel="step", title="Training loss")
    curves.legend()
    stages = [f"{_SMALL} px", f"{_LARGE} px,\nresized", f"{_LARGE} px,\nfine-tuned"]
    drawn = bars.bar(stages, list(accuracy.values()), color=("C0", "C7", "C1"))
    bars.bar_label(drawn, fmt="{:.0%}")
    bars.set(title="Held-out accuracy", ylim=(0, 1.1))
    bars.yaxis.set_major_formatter(PercentFormatter(1))
    figure.savefig(path, dpi=110)


def take_real_tour(folder: Path, steps: int) -> None:
    """Running it again resumes."""
    display, run = Display(speaks=True), folder / f"smolvlm-{_TILE_SIZE}-distilled"
    shipped, teacher, scans = compose_config([], _CONFIG), folder / "teacher", folder / "scans"
    test = write_split(folder / "receipts", "test", QUESTION, draw_receipts(_HELD_OUT, seed=0))
    scans.mkdir(exist_ok=True)
    images = -(-steps * shipped.train.batch_size // _EPOCHS)
    for index, (image, _) in enumerate(draw_receipts(images, seed=1)):
        image.save(scans / f"{index}.png")
    resize = f"model.tile_size={_TILE_SIZE}"
    table = Table("", "exact", "in the reply", "GFLOP per image", box=None)

    def score(stage: str, name: str, *keys: str) -> None:
        table.add_row(stage, *_figures(test, folder / "scores" / name, *keys))

    display.say(f"1. Ask SmolVLM-256M for the totals of {_HELD_OUT} receipts, one tile each")
    score("the release, at 512 px", "released")
    display.say(f"2. Resize its position table to {_TILE_SIZE} px, and ask again")
    score(f"resized to {_TILE_SIZE} px", "resized", resize)
    display.say(f"3. Teach it the release's replies to {images} other receipts, with no labels\n")
    if not teacher.exists():  # the receipts fit one tile, where the release would use 17
        convert(open_source(shipped.checkpoint.path), teacher, "hf", max_tiles=1)
    keys = ["train.objective=distill", f"distill.teacher={teacher}", f"data.path={scans}"]
    keys += [f"data.prompt={QUESTION}", resize, "model.max_tiles=1", f"train.steps={steps}"]
    run_finetune_here([f"--config={_CONFIG}", *keys, "optimizer.lr=3e-4", f"output_dir={run}"])
    score("resized and distilled", "distilled", f"checkpoint.path={run}")

    display.say("")
    display.say(table)
    ask = [f"checkpoint.path={run}", "--image", str(test.parent / "test" / "0.png")]
    display.say(f"\nNext: tiletune generate {shlex.join([*ask, '--prompt', QUESTION])}")


def _figures(data: Path, output: Path, *keys: str) -> tuple[str, str, str]:
    keys = (f"data.path={data}", f"output_dir={output}", "model.max_tiles=1", *keys)
    config = compose_config([*keys, "train.micro_batch_size=8"], _CONFIG)
    [scores] = evaluate(config, None, max_new_tokens=16, quiet=True)
    rows = map(json.loads, (output / "predictions.jsonl").read_text().splitlines())
    held = sum(row["answers"][0] in row["prediction"] for row in rows) / scores.samples
    processor = Processor(describe_target(config), config.data, today())
    sample = processor.prepare(open_dataset(config.data)[0])
    assert sample is not None
    flops = processor.family.forward_flops(len(sample.tokens), sample.canvases)
    return f"{scores.exact_match:.0%}", f"{held:.0%}", f"{flops / 1e9:.0f}"
