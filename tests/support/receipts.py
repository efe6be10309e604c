"""A few drawn receipts with JSON answers, and what transformers replies to a question."""

import json

from tests.support.comparing import their_inputs
from tiletune.tools.demo.datasets import draw_receipts

QUESTION = "Shop, total?"


def write_receipts(folder, count, seed=0, **columns):
    """metadata.jsonl beside images of three shapes."""
    folder.mkdir(parents=True)
    rows = []
    for index, (image, total) in enumerate(draw_receipts(count, seed)):
        image.resize((48, 16 + 16 * (index % 3))).save(folder / f"{index + 8}.png")
        answer = {"shop": "AB"[index % 2], "total": total}
        rows.append({"file_name": f"{index + 8}.png", "shop": answer["shop"], "answer": answer})
    return write_rows(folder / "metadata.jsonl", [row | columns for row in rows])


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_lines(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def their_reply(reference, messages, images, new_tokens):
    model, processor = reference
    inputs = their_inputs(processor, messages, images, prompt=True)
    output = model.generate(**inputs, max_new_tokens=new_tokens, do_sample=False)
    return processor.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


def asking(question, images=1):
    parts = [*[{"type": "image"}] * images, {"type": "text", "text": question}]
    return [{"role": "user", "content": parts}]
