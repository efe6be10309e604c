"""What transformers makes of a dataset row, run alone."""

import json

import torch
import torch.nn.functional as F
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from checkpoint.open import describe
from tiletune.config.schema import DataConfig
from tiletune.data.dataset import open_dataset
from tiletune.data.processor import Processor


def load_transformers(folder):
    model, report = AutoModelForImageTextToText.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values()), report
    return model.eval(), AutoProcessor.from_pretrained(folder)


def read_rows(path):
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    return [
        (row["messages"], [Image.open(path.parent / name) for name in row["images"]])
        for row in rows
    ]


def encode(processor, messages, images, prompt=False):
    rendered = processor.apply_chat_template(messages, add_generation_prompt=prompt)
    return processor(
        images=[images] if images else None,
        text=rendered,
        add_special_tokens=False,
        return_tensors="pt",
    )


def assistant_positions(processor, messages):
    def length(turns, prompt):
        rendered = processor.apply_chat_template(turns, add_generation_prompt=prompt)
        return len(processor.tokenizer.encode(rendered, add_special_tokens=False))

    return [
        position
        for index, turn in enumerate(messages)
        if turn["role"] == "assistant"
        for position in range(length(messages[:index], True), length(messages[: index + 1], False))
    ]


def token_mean_loss(model, processor, rows):
    total, count = 0, 0
    for messages, images in rows:
        inputs = encode(processor, messages, images)
        targets = torch.tensor(assistant_positions(processor, messages))
        logits = model(**inputs, logits_to_keep=targets - 1).logits[0]
        total = total + F.cross_entropy(logits, inputs["input_ids"][0, targets], reduction="sum")
        count += len(targets)
    return total / count


def normalized(image, normalization):
    scale, shift = torch.tensor(normalization)[:, :, None, None]
    return image.pixels * scale + shift, (image.rows, image.columns)


def our_samples(checkpoint, path):
    """The same rows through tiletune's data pipeline, and its pixel normalization."""
    config = DataConfig(path=str(path))
    processor = Processor(describe(str(checkpoint)), config, "26 Jul 2024")
    dataset = open_dataset(config)
    samples = [processor.load(processor.prepare(dataset[i])) for i in range(len(dataset))]
    return samples, processor.normalization
