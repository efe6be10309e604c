"""Halve SmolVLM's tile size, train it back, and show accuracy and cost at each stage."""

import json
import shlex
from pathlib import Path

from rich.table import Table

from tiletune.builder.preflight import describe_target
from tiletune.cli.launch import run_finetune_here
from tiletune.config.load import compose_config
from tiletune.data.chat.template import today
from tiletune.data.dataset import open_dataset
from tiletune.data.processor import Processor
from tiletune.display import Display
from tiletune.inference.evaluate.job import evaluate
from tiletune.tools.demo.datasets import QUESTION, draw_receipts, write_split

_CONFIG, _TILE_SIZE, _HELD_OUT = "smolvlm_lora", 256, 24


def take_real_tour(folder: Path, steps: int) -> None:
    """Running it again resumes."""
    display, run = Display(speaks=True), folder / f"smolvlm-{_TILE_SIZE}"
    samples = steps * compose_config([], _CONFIG).train.batch_size
    test = write_split(folder / "receipts", "test", QUESTION, draw_receipts(_HELD_OUT, seed=0))
    train = write_split(folder / "receipts", "train", QUESTION, draw_receipts(samples, seed=1))
    resize = f"model.tile_size={_TILE_SIZE}"
    table = Table("", "exact", "in the reply", "GFLOP per image", box=None)

    def score(stage: str, name: str, *keys: str) -> None:
        table.add_row(stage, *_figures(test, folder / "scores" / name, *keys))

    display.say(f"1. Ask SmolVLM-256M for the totals of {_HELD_OUT} receipts, one tile each")
    score("the release, at 512 px", "released")
    display.say(f"2. Resize its position table to {_TILE_SIZE} px, and ask again")
    score(f"resized to {_TILE_SIZE} px", "resized", resize)
    display.say(f"3. Fine-tune it at {_TILE_SIZE} px on {samples} other receipts\n")
    keys = [f"data.path={train}", resize, "model.max_tiles=1", f"output_dir={run}"]
    run_finetune_here([f"--config={_CONFIG}", *keys, "optimizer.lr=3e-4"])  # the run is short
    score("resized and fine-tuned", "trained", f"checkpoint.path={run}")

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
