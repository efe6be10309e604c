"""`eval` of the released SmolVLM beside transformers' batched generate, and the time per token.

Both sides start from image files and a loaded model. tiletune finds the loss too.
"""

import argparse
import json
import sys
import tempfile
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

from benchmarks.measuring import seconds_of
from checkpoint.open import open_source
from tiletune.builder.model import compute_dtype
from tiletune.builder.preflight import target_of
from tiletune.config.load import compose_config
from tiletune.config.schema import MeshConfig
from tiletune.data.chat.template import today
from tiletune.data.dataset import open_dataset
from tiletune.data.processor import Processor
from tiletune.data.sample import Sample
from tiletune.display import Display
from tiletune.distributed.mesh import World, join_world
from tiletune.inference.decoding import Sampling, generate
from tiletune.inference.evaluate.scorer import Scorer
from tiletune.inference.load import load_for_inference
from tiletune.tools.demo.datasets import draw_receipts

_QUESTIONS = (
    "What is the total?",
    "Name the first item.",
    "Is this a receipt?",
    "What was bought?",
)
_CONTEXTS, _TIMED_TOKENS, _TURNS = (200, 2000), 40, 2


def main(world: World) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.inference", description=__doc__)
    parser.add_argument("--checkpoint", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--rows", type=int, default=16)
    parser.add_argument("--batch-size", type=int, default=16, help="of transformers")
    parser.add_argument("--max-new-tokens", type=int, default=64)
    args = parser.parse_args()
    config = compose_config(["model.max_tiles=1"])
    source = open_source(args.checkpoint)
    target = target_of(source.description, config)
    processor = Processor(target, config.data, today())
    model = load_for_inference(config, source, target.spec, world)
    scorer = Scorer(model, processor, config, args.max_new_tokens, "last")
    theirs = AutoModelForImageTextToText.from_pretrained(
        args.checkpoint, dtype=compute_dtype(config, world.device)
    ).to(world.device)
    their_processor = AutoProcessor.from_pretrained(args.checkpoint, do_image_splitting=False)
    replies: dict[str, list[str]] = {}

    def tiletune(data: Path) -> None:
        config.data.path = str(data)
        dataset = open_dataset(config.data, processor)
        tally = scorer.score_all(dataset, dataset.distinct(), world, Display(speaks=False))
        replies["ours"] = [reply["prediction"] for reply in tally.replies.values()]

    def transformers(data: Path) -> None:
        rows, replies["theirs"] = map(json.loads, data.read_text().splitlines()), []
        while batch := list(islice(rows, args.batch_size)):
            inputs = _prompts(their_processor, batch).to(world.device)
            tokens = theirs.generate(**inputs, max_new_tokens=args.max_new_tokens, do_sample=False)
            new = tokens[:, inputs["input_ids"].shape[1] :]
            replies["theirs"] += their_processor.batch_decode(new, skip_special_tokens=True)

    print(
        "| Questions per image | tiletune, rows per second | transformers | Ratio | Same replies |"
    )
    print("|---" * 5 + "|")
    with tempfile.TemporaryDirectory() as folder:
        for questions, rows in ((1, 1), (1, args.rows), (4, args.rows)):
            data = _write_rows(Path(folder), rows, questions)
            ours, peer = (
                seconds_of(partial(f, data), world.device) for f in (tiletune, transformers)
            )
            same = sum(map(str.__eq__, replies["ours"], replies["theirs"]))
            if rows > 1:  # the first only warms up
                speeds = f"{rows / ours:.3g} | {rows / peer:.3g} | {peer / ours:.2f}x"
                print(f"| {questions} | {speeds} | {same} of {rows} |")
            if same < rows and world.device.type == "cpu":
                sys.exit(f"In fp32, these should be the same:\n{replies}")
    _print_token_times(scorer, world.device)


def _write_rows(folder: Path, rows: int, questions: int) -> Path:
    lines = []
    for index, (image, total) in enumerate(draw_receipts(-(-rows // questions), seed=0)):
        image.save(path := folder / f"{index}.png")
        for number in range(index, index + questions):
            question = _QUESTIONS[number % len(_QUESTIONS)]
            lines.append(json.dumps({"image": str(path), "question": question, "answer": total}))
    (folder / "rows.jsonl").write_text("\n".join(lines[:rows]))
    return folder / "rows.jsonl"


def _prompts(processor: Any, rows: list[dict[str, str]]) -> Any:
    parts = (
        [{"type": "image", "path": row["image"]}, {"type": "text", "text": row["question"]}]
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


def _print_token_times(scorer: Scorer, device: torch.device) -> None:
    """Of one reply, in turns, since a shared machine's speed drifts."""
    spent = dict.fromkeys(_CONTEXTS, 0.0)
    for context in _CONTEXTS * _TURNS:
        prompt = Sample([5] * context, [False] * context, [])
        sampling = Sampling(1 + _TIMED_TOKENS)
        steps = generate(scorer.model, [prompt], scorer.processor.normalization, (), sampling)
        next(steps)
        spent[context] += seconds_of(partial(list, steps), device)
    short, long = (1000 * spent[c] / (_TURNS * _TIMED_TOKENS) for c in _CONTEXTS)
    times = f"{short:.3g} after 200, and {long:.3g} after 2,000"
    print(f"\nMilliseconds per token: {times} ({long / short:.2f}x)")


if __name__ == "__main__":
    with join_world(MeshConfig()) as joined:
        main(joined)
