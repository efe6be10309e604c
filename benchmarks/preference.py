"""One epoch of DPO on the released SmolVLM, in tiletune and in TRL, each in a fresh process.

The time runs from image files and a loaded model to the last step, with the reference's pass.
"""

import argparse
import json
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from PIL import Image

import tiletune
from benchmarks.receipts import pair, write_rows
from checkpoint.convert import convert
from checkpoint.open import open_source
from tiletune.training.objectives.objective import Preference
from tiletune.training.trainer import Trainer

_RATE = 1e-6


@dataclass(frozen=True)
class Job:
    model: Path
    data: Path
    batch_size: int
    lora_rank: int
    recomputes: bool


def ours(job: Job, output: str) -> float:
    spent = []

    def timed(method: Callable[..., None]) -> Callable[..., None]:
        def run(*arguments: Any) -> None:
            began = time.perf_counter()
            method(*arguments)
            spent.append(time.perf_counter() - began)

        return run

    train = {"objective": "dpo", "trainable": ["encoder", "fusion", "decoder"]}
    keys = [f"train.{key}={job.batch_size}" for key in ("batch_size", "micro_batch_size")]
    keys += [f"train.activation_checkpointing={'full' if job.recomputes else 'false'}"]
    keys += [f"lora.rank={job.lora_rank}"] * bool(job.lora_rank)
    keys += [f"optimizer.lr={_RATE}", "checkpoint.every=0", "data.workers=0"]
    with (
        patch.object(Preference, "prepare", timed(Preference.prepare)),
        patch.object(Trainer, "train", timed(Trainer.train)),
    ):
        tiletune.train(*keys, checkpoint=job.model, train=train, data=job.data, output_dir=output)
    return sum(spent)


def trl(job: Job, output: str) -> float:
    # Imported here, so that they count towards its memory alone.
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoModelForImageTextToText, AutoProcessor
    from trl import DPOConfig, DPOTrainer

    rows = [
        {
            "images": [Image.open(job.data.parent / row["image"]).convert("RGB")],
            "prompt": [{"role": "user", "content": row["prompt"]}],
            **{s: [{"role": "assistant", "content": row[s]}] for s in ("chosen", "rejected")},
        }
        for row in map(json.loads, job.data.read_text().splitlines())
    ]
    settings = DPOConfig(
        output,
        per_device_train_batch_size=job.batch_size,
        num_train_epochs=1,
        learning_rate=_RATE,
        activation_checkpointing=job.recomputes,
        use_cpu=not torch.cuda.is_available(),
        bf16=torch.cuda.is_available(),
        max_length=None,
        save_strategy="no",
        report_to=[],
    )
    lora = LoraConfig(r=job.lora_rank, target_modules="all-linear") if job.lora_rank else None
    trainer = DPOTrainer(
        AutoModelForImageTextToText.from_pretrained(job.model, dtype=torch.float32),
        args=settings,
        train_dataset=Dataset.from_list(rows),
        processing_class=AutoProcessor.from_pretrained(job.model),
        peft_config=lora,
    )
    began = time.perf_counter()
    trainer.train()
    return time.perf_counter() - began


def _measure(contender: Callable[[Job, str], float], job: Job) -> tuple[float, float]:
    """Seconds, and peak GiB."""
    with tempfile.TemporaryDirectory() as output, redirect_stdout(sys.stderr):
        seconds = contender(job, output)
    if torch.cuda.is_available():
        return seconds, torch.cuda.max_memory_allocated() / 2**30
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.preference", description=__doc__)
    parser.add_argument("--checkpoint", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--tile-size", type=int, default=256)
    parser.add_argument("--pairs", type=int, default=8)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--lora-ranks", type=int, nargs="+", default=[16, 0], help="0 trains all")
    args = parser.parse_args()
    print("| Trains | Checkpointing | Pairs per second | TRL's | Peak GiB | TRL's |")
    print("|---" * 6 + "|")
    with (
        tempfile.TemporaryDirectory() as name,
        ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as fresh,
    ):
        model, data = Path(name) / "model", write_rows(Path(name), args.pairs, 0, pair)
        convert(open_source(args.checkpoint), model, "hf", tile_size=args.tile_size, max_tiles=1)
        for rank in args.lora_ranks:
            for recomputes in (False, True):
                job = Job(model, data, args.batch_size, rank, recomputes)
                (seconds, peak), (their_seconds, their_peak) = (
                    fresh.submit(_measure, contender, job).result() for contender in (ours, trl)
                )
                cells = (
                    f"LoRA {rank}" if rank else "All",
                    "Every layer" if recomputes else "None",
                    f"{args.pairs / seconds:.3g}",
                    f"{args.pairs / their_seconds:.3g} ({their_seconds / seconds:.2f}x)",
                    f"{peak:.1f}",
                    f"{their_peak:.1f} ({peak / their_peak:.2f}x)",
                )
                print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
