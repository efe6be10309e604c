"""`predict` beside transformers' batched `generate`, on the same JPEGs.

Every reply has the same length, whatever tokens it holds. Each side is timed from its loaded model
to its last reply's text, which includes starting the workers and preparing the images.
"""

import argparse
import gc
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForImageTextToText, AutoProcessor

import tiletune
from benchmarks.gpu.inputs import write_checkpoints, write_dataset
from tiletune.inference import engine
from tiletune.inference.dataloader import RowRunner
from tiletune.inference.sampling import Sampling
from tiletune.models.common.model import Model

_PEER_WORKERS = 8


class Result(NamedTuple):
    replies: list[str]
    seconds: float

    @property
    def rows_per_second(self) -> float:
        return len(self.replies) / self.seconds


@contextmanager
def _timing(methods: Sequence[tuple[type, str]]) -> Iterator[list[float]]:
    """Collects the CPU time that this thread spends in each call of these methods."""
    spent: list[float] = []

    def timed(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            began, result = time.thread_time(), method(*arguments)
            spent.append(time.thread_time() - began)
            return result

        return call

    with ExitStack() as stack:
        for owner, name in methods:
            stack.enter_context(patch.object(owner, name, timed(getattr(owner, name))))
        yield spent


def run_tiletune(
    checkpoint: Path, data: Path, new_tokens: int, keys: Sequence[str]
) -> tuple[Result, float]:
    """Also returns the main thread's CPU seconds outside the model."""
    starts, run, append = [], RowRunner.run, engine.Generation.append

    def marked(*arguments: Any) -> Any:
        starts.append((time.monotonic(), time.thread_time()))
        return run(*arguments)

    def never_stopping(generation: engine.Generation, token: int, log_prob: float, _: bool) -> None:
        append(generation, token, log_prob, False)

    with (
        patch.object(RowRunner, "run", marked),
        patch.object(engine.Generation, "append", never_stopping),
        patch.object(engine, "end_of_first_repeat", lambda *_: None),
        _timing([(Model, "forward"), (Model, "encode"), (Sampling, "choose")]) as in_model,
    ):
        rows = tiletune.predict(str(checkpoint), *keys, data=data, max_new_tokens=new_tokens)
    result = Result([row["prediction"] for row in rows], time.monotonic() - starts[0][0])
    return result, time.thread_time() - starts[0][1] - sum(in_model)


def run_transformers(
    checkpoint: Path, data: Path, new_tokens: int, batch_sizes: Sequence[int]
) -> dict[int, Result]:
    """By batch size. One that runs out of memory is left out."""
    on_gpu = torch.cuda.is_available()
    device, dtype = ("cuda", torch.bfloat16) if on_gpu else ("cpu", torch.float32)
    model: Any = AutoModelForImageTextToText.from_pretrained(
        checkpoint, dtype=dtype, device_map=device
    )
    model.generation_config.eos_token_id = None
    torch.backends.cuda.enable_cudnn_sdp(False)  # it would plan anew for every length
    processor = AutoProcessor.from_pretrained(checkpoint)
    rows: Any = [json.loads(line) for line in data.read_text().splitlines()]
    workers = min(_PEER_WORKERS, len(os.sched_getaffinity(0)) - 1) if on_gpu else 0
    collate, results = partial(_prompts, processor, data.parent), {}
    for size in batch_sizes:
        began, replies = time.monotonic(), []
        try:
            for inputs in DataLoader(rows, size, collate_fn=collate, num_workers=workers):
                tokens = model.generate(
                    **inputs.to(device), max_new_tokens=new_tokens, do_sample=False
                )
                new = tokens[:, inputs["input_ids"].shape[1] :]
                replies += processor.batch_decode(new, skip_special_tokens=True)
        except torch.OutOfMemoryError:
            continue
        results[size] = Result(replies, time.monotonic() - began)
    return results


def _prompts(processor: Any, folder: Path, rows: list[dict[str, str]]) -> Any:
    parts = (
        [
            {"type": "image", "path": str(folder / row["image"])},
            {"type": "text", "text": row["question"]},
        ]
        for row in rows
    )
    return processor.apply_chat_template(
        [[{"role": "user", "content": content}] for content in parts],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
        processor_kwargs={"padding": True, "padding_side": "left"},
    )


def _write_rows(folder: Path, images: str, rows: int, questions: int) -> Path:
    data = write_dataset(folder, images, rows)
    lines = [json.loads(line) for line in data.read_text().splitlines()]
    shared = (row | {"image": lines[n // questions]["image"]} for n, row in enumerate(lines))
    data.write_text("\n".join(map(json.dumps, shared)))
    return data


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.inference", description=__doc__)
    add = parser.add_argument
    add("keys", nargs="*", metavar="KEY=VALUE", help="for tiletune")
    add("--checkpoint", type=Path, help="(default: the released SmolVLM on one tile of 256 px)")
    add("--images", choices=("crops", "pages"), default="crops")
    add("--rows", type=int, default=128)
    add("--questions", type=int, default=1, help="per image")
    add("--batch-sizes", type=int, nargs="+", default=[32, 128], help="for transformers to try")
    add("--max-new-tokens", type=int, default=64)
    args = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        checkpoint = (
            args.checkpoint or write_checkpoints(folder, {"smolvlm-256px"}, {})["smolvlm-256px"]
        )
        job = (
            checkpoint,
            _write_rows(folder, args.images, args.rows, args.questions),
            args.max_new_tokens,
        )
        ours, outside = run_tiletune(*job, args.keys)
        gc.collect()
        torch.cuda.empty_cache()
        peers = run_transformers(*job, args.batch_sizes)
    if not peers:
        sys.exit("transformers ran out of memory. Give smaller --batch-sizes.")
    size, peer = min(peers.items(), key=lambda item: item[1].seconds)
    same = sum(map(str.__eq__, ours.replies, peer.replies))
    print(
        f"Rows per second: tiletune {ours.rows_per_second:.3g}, transformers "
        f"{peer.rows_per_second:.3g} at batch {size} ({peer.seconds / ours.seconds:.2f}x). "
        f"Same replies: {same} of {args.rows}."
    )
    if not torch.cuda.is_available():  # on a GPU, waiting for the device counts as CPU time
        print(f"The main process, outside the model: {1000 * outside / args.rows:.2g} ms per row.")
        if same < args.rows:
            sys.exit("In fp32, all replies should be the same.")


if __name__ == "__main__":
    main()
