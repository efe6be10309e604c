"""Train at a tile size too small to read, resize, fine-tune, and score each stage."""

from importlib.util import find_spec
from pathlib import Path

from tiletune.cli.launch import run_finetune_here
from tiletune.config.load import compose_config
from tiletune.config.schema import MeshConfig
from tiletune.display import Display
from tiletune.distributed.collectives import all_or_none
from tiletune.distributed.mesh import join_world
from tiletune.inference.evaluate.job import evaluate
from tiletune.tools.demo.datasets import NAMES, SHEET_SIZE, write_sheets
from tiletune.tools.demo.tiny_model import write_tiny_model
from tiletune.training.outputs.metrics import read_metrics

_SMALL, _LARGE = SHEET_SIZE // 4, SHEET_SIZE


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
