"""scikit-learn's handwritten digits as chat rows.

They are the test set of UCI's "Optical Recognition of Handwritten Digits", collected by
E. Alpaydin and C. Kaynak.
"""

import json
from pathlib import Path

import numpy as np
from PIL import Image

NAMES = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
_HELD_OUT = 300


def write_digits(folder: Path) -> None:
    """train.jsonl, test.jsonl and images/."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    (folder / "images").mkdir(parents=True, exist_ok=True)
    lines = []
    for index in np.random.RandomState(0).permutation(len(digits.target)):
        name = f"images/{index}.png"
        Image.fromarray((digits.images[index] * 255 / 16).astype(np.uint8)).save(folder / name)
        question = [{"type": "image"}, {"type": "text", "text": "Digit?"}]
        messages = [
            {"role": "user", "content": question},
            {"role": "assistant", "content": NAMES[digits.target[index]]},
        ]
        lines.append(json.dumps({"messages": messages, "images": [name]}) + "\n")
    (folder / "test.jsonl").write_text("".join(lines[:_HELD_OUT]))
    (folder / "train.jsonl").write_text("".join(lines[_HELD_OUT:]))
