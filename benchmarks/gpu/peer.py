"""A LoRA training loop on transformers with PEFT, or on Unsloth: peer.py NAME METRICS_FILE

It may run in another environment, so it imports nothing of this repository. It does its imports,
and then waits for a job on standard input. It appends a line to the file after the imports, after
loading the model, after each step, and when a setting runs out of memory.
"""

# ruff: noqa: E402
import importlib.util
import sys
import time

_STARTED = time.monotonic()
_IS_UNSLOTH = sys.argv[1:2] == ["Unsloth"]
if _IS_UNSLOTH:  # before the libraries that it patches
    if importlib.util.find_spec("unsloth") is None:
        sys.exit(0)
    from unsloth import FastVisionModel

import gc
import json
import os
import resource
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from PIL import Image
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader
from transformers import AutoModelForImageTextToText, AutoProcessor, BitsAndBytesConfig

Job = dict[str, Any]
_RANK, _ALPHA = 16, 32
_WORKERS = 8
_IGNORE_INDEX = -100
_ON_GPU = torch.cuda.is_available()
_DEVICE, _DTYPE = ("cuda", torch.bfloat16) if _ON_GPU else ("cpu", torch.float32)


def load_model(folder: str, load_in_4bit: bool) -> Any:
    if _IS_UNSLOTH:
        model, _ = FastVisionModel.from_pretrained(
            folder, load_in_4bit=load_in_4bit, use_gradient_checkpointing="unsloth"
        )
        return FastVisionModel.get_peft_model(model, **_lora_options(model))
    options = {"dtype": _DTYPE, "device_map": _DEVICE}
    if load_in_4bit:
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=_DTYPE
        )
    model = AutoModelForImageTextToText.from_pretrained(folder, **options)
    lora = LoraConfig(**_lora_options(model))
    return get_peft_model(model, lora, autocast_adapter_dtype=False)  # bf16 adapters are faster


def _lora_options(model: Any) -> dict[str, Any]:
    """Every linear layer but the LM head. Unsloth's "all-linear" omits the projector's."""
    head = model.get_output_embeddings()
    targets = [
        name
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear) and module is not head
    ]
    return {"r": _RANK, "lora_alpha": _ALPHA, "lora_dropout": 0, "target_modules": targets}


def set_checkpointing(model: Any, enabled: bool) -> None:
    if _IS_UNSLOTH:
        mode = "unsloth" if enabled else False
        FastVisionModel.for_training(model, use_gradient_checkpointing=mode)
        return
    model.train()
    if enabled:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    else:
        model.gradient_checkpointing_disable()
    for layer in model.modules():  # those switches do not reach Mllama's encoder
        if type(layer).__name__ == "MllamaVisionEncoderLayer":
            vars(layer).pop("forward", None)
            if enabled:
                layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)


def collate(processor: Any, folder: Path, rows: list[dict[str, str]]) -> dict[str, Tensor]:
    """The labels are each answer and its end-of-turn token, as in tiletune."""

    def count_tokens(text: str) -> int:
        return len(processor.tokenizer.encode(text, add_special_tokens=False))

    texts, spans = [], []  # the labels' start and stop, counted from the end of the text
    for row in rows:
        parts = [{"type": "image"}, {"type": "text", "text": row["question"]}]
        user = {"role": "user", "content": parts}
        assistant = {"role": "assistant", "content": [{"type": "text", "text": row["answer"]}]}
        prompt = processor.apply_chat_template([user], add_generation_prompt=True)
        text = processor.apply_chat_template([user, assistant], add_generation_prompt=False)
        reply = text.removeprefix(prompt)
        texts.append(text)
        spans.append((count_tokens(reply), count_tokens(reply) - count_tokens(reply.rstrip())))
    processor.tokenizer.padding_side = "right"  # which lets Unsloth skip the attention mask
    batch = processor(
        images=[[Image.open(folder / row["image"]).convert("RGB")] for row in rows],
        text=texts,
        add_special_tokens=False,
        padding=True,
        pad_to_multiple_of=64,  # cuDNN plans attention anew for each length
        return_tensors="pt",
    )
    labels = torch.full_like(batch["input_ids"], _IGNORE_INDEX)
    ends = batch["attention_mask"].sum(dim=1).tolist()
    for index, (end, (start, stop)) in enumerate(zip(ends, spans, strict=True)):
        span = slice(end - start, end - stop)
        labels[index, span] = batch["input_ids"][index, span]
    if len(rows) == 1:
        # A mask would rule out flash attention, which one unpadded row gets. Causal attention
        # never reads the padding on the right.
        del batch["attention_mask"]
    return {**batch, "labels": labels}


def train(model: Any, processor: Any, job: Job, micro_batch_size: int) -> Iterator[float]:
    """Each step's loss: the mean over its labels."""
    dataset = Path(job["dataset"])
    rows: Any = [json.loads(line) for line in dataset.read_text().splitlines()]
    loader = DataLoader(
        rows,
        micro_batch_size,
        collate_fn=partial(collate, processor, dataset.parent),
        num_workers=min(_WORKERS, len(os.sched_getaffinity(0)) - 1),
        pin_memory=_ON_GPU,
    )
    batches = iter(loader)
    adapters = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(adapters, lr=1e-4, fused=True)
    for _ in range(job["steps"]):
        # As in transformers' Trainer, a step's micro-batches are fetched first, to count labels.
        micro_batches = [next(batches) for _ in range(job["batch_size"] // micro_batch_size)]
        counts = [int((batch["labels"] != _IGNORE_INDEX).sum()) for batch in micro_batches]
        total = torch.zeros((), device=_DEVICE)
        for batch, count in zip(micro_batches, counts, strict=True):
            inputs = {key: value.to(_DEVICE, non_blocking=True) for key, value in batch.items()}
            with torch.autocast(_DEVICE, torch.bfloat16, enabled=_ON_GPU):
                loss = model(**inputs, use_cache=False).loss * (count / sum(counts))
            loss.backward()
            total += loss.detach()
        torch.nn.utils.clip_grad_norm_(adapters, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        yield total.item()


def run(job: Job) -> Iterator[dict[str, Any]]:
    """Trains each case at the first of its settings that fits, and yields the lines to log."""
    processor = AutoProcessor.from_pretrained(job["checkpoint"])
    model = load_model(job["checkpoint"], job["load_in_4bit"])
    initial = [(w, w.detach().to("cpu", copy=True)) for w in model.parameters() if w.requires_grad]
    yield {"event": "loaded"}
    for settings in job["cases"]:
        for micro_batch_size, checkpointing in settings:
            for weight, values in initial:  # so that every setting's first loss is comparable
                weight.detach().copy_(values)
                weight.grad = None
            gc.collect()
            if _ON_GPU:
                torch.cuda.empty_cache()
                torch.cuda.reset_peak_memory_stats()
            set_checkpointing(model, checkpointing)
            try:
                for loss in train(model, processor, job, micro_batch_size):
                    yield {"loss": loss, "peak_memory_bytes": _peak_memory_bytes()}
                break
            except torch.OutOfMemoryError:
                yield {"event": "out of memory"}


def _peak_memory_bytes() -> int:
    if _ON_GPU:
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def main() -> None:
    with open(sys.argv[2], "a", buffering=1) as metrics:
        print(json.dumps({"seconds": time.monotonic() - _STARTED}), file=metrics)
        for line in run(json.load(sys.stdin)):
            print(json.dumps(line), file=metrics)


if __name__ == "__main__":
    main()
