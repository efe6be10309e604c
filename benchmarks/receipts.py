"""What short runs of the released SmolVLM learn from drawn receipts."""

import argparse
import json
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import redirect_stdout
from itertools import product
from pathlib import Path
from typing import Any

import tiletune
from tiletune.tools.demo.datasets import draw_priced_receipts

Rows = Callable[[dict[str, str]], Iterable[dict[str, str]]]
_KEYS = (
    "model.max_tiles=1",
    *("optimizer.lr=3e-4", "checkpoint.every=0", "lora.merge=false", "data.workers=0"),
)


def questions(prices: dict[str, str]) -> Iterator[dict[str, str]]:
    """3 to 5 of them."""
    for name, price in prices.items():
        yield {"question": f"What is the price of: {name}?", "answer": price}


def pair(prices: dict[str, str]) -> Iterator[dict[str, str]]:
    """Both answers are on the receipt, and either is as likely without it."""
    (name, price), (_, other), *_ = prices.items()
    yield {"prompt": f"What is the price of: {name}?", "chosen": price, "rejected": other}


def write_rows(folder: Path, receipts: int, seed: int, rows: Rows) -> Path:
    lines: list[str] = []
    for index, (image, prices) in enumerate(draw_priced_receipts(receipts, seed)):
        image.save(folder / (name := f"{seed}-{index}.png"))
        lines += (json.dumps({"image": name, **row}) + "\n" for row in rows(prices))
    (path := folder / f"{seed}.jsonl").write_text("".join(lines))
    return path


def _train(rows: Rows, receipts: int, held_out: int, *keys: str) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as name, redirect_stdout(sys.stderr):
        data = write_rows(Path(name), receipts, 1, rows)
        validation = write_rows(Path(name), held_out, 0, rows)
        run = tiletune.train(
            *_KEYS,
            *keys,
            config="smolvlm_lora",
            data=data,
            validation=validation,
            output_dir=Path(name) / "run",
        )
        return list(run.metrics)


def grouping() -> None:
    print("| data.group_by_image | Seed | Exact | Loss | Tiles encoded |\n" + "|---" * 5 + "|")
    for seed, grouped in product((0, 1), ("false", "true")):
        keys = (f"data.group_by_image={grouped}", f"train.seed={seed}", "train.batch_size=8")
        more = ("model.tile_size=192", "validation.metric=exact_match")
        history = _train(questions, 48, 30, *keys, *more)
        scores = f"{history[-1]['val_exact_match']:.0%} | {history[-1]['val_loss']:.3f}"
        tiles = sum(row["encoded_tiles"] for row in history)
        print(f"| {grouped} | {seed} | {scores} | {tiles} |", flush=True)


def preference() -> None:
    last = _train(pair, 96, 80, "model.tile_size=256", "train.objective=dpo")[-1]
    print(f"Held out: accuracy {last['val_accuracy']:.0%}, margin {last['val_margin']:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.receipts", description=__doc__)
    parser.add_argument("run", choices=("grouping", "preference"))
    {"grouping": grouping, "preference": preference}[parser.parse_args().run]()
