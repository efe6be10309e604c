"""What the accuracy benchmarks share: training a run, and its replies in stock transformers."""

import json
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

import tiletune
from tests.support.tracing import Trace
from tiletune.training.outputs.metrics import read_metrics

CONFIG, RELEASE = "smolvlm_lora", "HuggingFaceTB/SmolVLM-256M-Instruct"
_COMMAND = [sys.executable, str(Path(__file__).parents[1] / "recipes" / "command.py")]
_BATCH_SIZE = 25

Results = dict[str, Any]


def run_tiletune(*words: object) -> None:
    subprocess.run([*_COMMAND, *map(str, words)], stdout=sys.stderr, check=True)


def train(run: Path, keys: Sequence[str]) -> Results:
    began = time.monotonic()
    run_tiletune("train", f"--config={CONFIG}", "model.max_tiles=1", f"output_dir={run}", *keys)
    stepping = sum(row["seconds"] or 0 for row in read_metrics(run))  # more, if it was resumed
    return {"seconds": max(time.monotonic() - began, stepping)}


def kept(path: Path, measure: Callable[[], Results]) -> Results:
    if not path.exists():
        path.write_text(json.dumps(measure()))
    return dict(json.loads(path.read_text()))


@torch.no_grad()
def stock_replies(
    checkpoint: str, data: Path, max_new_tokens: int, fit: str | None = None
) -> Results:
    """Greedy, in fp32 and on one tile. Returns each row's reply, and the FLOPs of a prompt."""
    model = AutoModelForImageTextToText.from_pretrained(checkpoint, dtype=torch.float32)
    processor = AutoProcessor.from_pretrained(checkpoint, do_image_splitting=False)
    rows = [json.loads(line) for line in data.read_text().splitlines()]

    def chat(row: dict[str, str]) -> list[dict[str, Any]]:
        path = data.parent / row["image"]
        image = tiletune.fit_image(path, fit) if fit else Image.open(path)
        parts = [{"type": "image", "image": image}, {"type": "text", "text": row["question"]}]
        return [{"role": "user", "content": parts}]

    def prompts(batch: list[dict[str, str]]) -> Any:  # of one length, so none is padded
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True}
        return processor.apply_chat_template(list(map(chat, batch)), return_tensors="pt", **options)

    for start in range(0, len(rows), _BATCH_SIZE):
        inputs = prompts(batch := rows[start : start + _BATCH_SIZE])
        outputs = {"return_dict_in_generate": True, "output_logits": True}
        made = model.generate(**inputs, max_new_tokens=max_new_tokens, do_sample=False, **outputs)
        new = made.sequences[:, inputs["input_ids"].shape[1] :]
        chances = torch.stack([logits.softmax(-1).amax(-1) for logits in made.logits], dim=1)
        chances[new == model.generation_config.pad_token_id] = 1  # after the reply's end
        texts = processor.batch_decode(new, skip_special_tokens=True)
        for row, text, confidence in zip(batch, texts, chances.prod(1).tolist(), strict=True):
            row |= {"reply": text.strip(), "confidence": confidence}
    first, trace = prompts(rows[:1]), Trace()
    with trace.recording():
        model(**first, logits_to_keep=1)
    return {"rows": rows, "flops": trace.work["flops"]}
