"""A folder's accuracy and cost, in stock transformers."""

import json
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

from tests.support.tracing import Trace

_BATCH_SIZE, _LONGEST_REPLY = 10, 24


@torch.no_grad()
def score(checkpoint: str, data: Path, **image_settings: Any) -> dict[str, float]:
    """Greedy, in fp32. Letter case and outer spaces do not count."""
    model = AutoModelForImageTextToText.from_pretrained(checkpoint, dtype=torch.float32)
    processor = AutoProcessor.from_pretrained(checkpoint, **image_settings)
    rows = [json.loads(line) for line in data.read_text().splitlines()]

    def prompts(batch: list[dict[str, str]]) -> Any:
        parts = (
            [
                {"type": "image", "path": str(data.parent / row["image"])},
                {"type": "text", "text": row["question"]},
            ]
            for row in batch
        )
        chats = [[{"role": "user", "content": content}] for content in parts]
        return processor.apply_chat_template(
            chats, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        )

    replies = []
    for start in range(0, len(rows), _BATCH_SIZE):
        inputs = prompts(rows[start : start + _BATCH_SIZE])  # of one length, so none is padded
        tokens = model.generate(**inputs, max_new_tokens=_LONGEST_REPLY, do_sample=False)
        new = tokens[:, inputs["input_ids"].shape[1] :]
        replies += processor.batch_decode(new, skip_special_tokens=True)
    pairs = [(r["answer"].lower(), x.strip().lower()) for r, x in zip(rows, replies, strict=True)]
    first, trace = prompts(rows[:1]), Trace()
    with trace.recording():
        model(**first, logits_to_keep=1)
    return {
        "exact": sum(date == reply for date, reply in pairs) / len(rows),
        "held": sum(date in reply for date, reply in pairs) / len(rows),
        "flops": trace.work["flops"],
    }
